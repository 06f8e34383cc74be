"""nuScenes as scenes."""

from .prepare import prepare_nuscenes

__all__ = ["prepare_nuscenes"]
