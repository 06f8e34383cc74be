"""Recordings as scenes."""

from .prepare import Cutting, iter_clips, prepare_video

__all__ = ["Cutting", "iter_clips", "prepare_video"]
