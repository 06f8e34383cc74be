"""Other trainers' conversations as scenes."""

from .prepare import prepare_llava

__all__ = ["prepare_llava"]
