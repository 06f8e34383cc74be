"""Encode a scene once, then answer its questions."""
