"""Recordings as scenes."""

from .cutting import Cutting
from .prepare import iter_clips, prepare_video
from .syncing import Telemetry

__all__ = ["Cutting", "Telemetry", "iter_clips", "prepare_video"]
