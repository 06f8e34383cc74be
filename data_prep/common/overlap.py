"""Telling which frames are the same picture, also where clips hold their own copies of it."""

import hashlib
import os
from collections.abc import Iterable

from drive_leo.progress import track
from drive_leo.scenes import Scene
from drive_leo.storage.files import file_digest

_GLANCE_BYTES = 4096


def _glance(path: str) -> object:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(size // 2)
            return (size, hashlib.sha256(file.read(_GLANCE_BYTES)).digest()) if size else path
    except OSError:
        return path


def frame_identities(scenes: Iterable[Scene]) -> dict[str, str]:
    """For each frame's path, a name that it shares with its copies. Only likely copies are read whole."""
    paths = list(dict.fromkeys(frame.path for scene in scenes for frame in scene.frames))
    alike: dict[object, list[str]] = {}
    for path in track(paths, "Comparing frames", "frame"):
        alike.setdefault(_glance(path) if os.path.isfile(path) else path, []).append(path)
    groups = track(alike.values(), "Comparing copies", "frame")
    return {path: file_digest(path) if len(group) > 1 else path for group in groups for path in group}
