"""Where DriveLM's object tags, such as `<c1,CAM_BACK,1088.3,497.5>`, lie in a scene's pictures."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from drive_leo.errors import DriveLeoError
from drive_leo.media import preview
from drive_leo.media.images import image_size
from drive_leo.scenes import Frame, KeyObject, Scene

_TAG = re.compile(r"<\s*(\w+)\s*,\s*(\w+)\s*,\s*(\d+\.?\d*)\s*,\s*(\d+\.?\d*)\s*>")
_size = lru_cache(1024)(image_size)


class Mark(NamedTuple):
    """A tag's point, in pixels. `known` is the scene's own object, which a model's tag may miss."""

    name: str
    x: float
    y: float
    known: KeyObject | None


class TaggedCamera(NamedTuple):
    name: str
    frame: Frame
    size: tuple[int, int]
    marks: list[Mark]


def _parse(texts: Iterable[str]) -> list[tuple[str, str, float, float]]:
    return [
        (name, preview.camera_name(Frame("", camera=camera)), float(x), float(y))
        for text in texts
        for name, camera, x, y in _TAG.findall(text)
    ]


def tagged_cameras(scene: Scene, texts: Iterable[str]) -> list[TaggedCamera]:
    """A tag is about the last moment. One that names no camera of the scene is not drawn."""
    tags = dict.fromkeys(_parse(texts))
    if not tags or not scene.frames:
        return []
    known = {tag: one for one in scene.objects for tag in _parse([one.tag])}
    cameras = []
    for frame in preview.around_the_car(preview.moments(scene.frames)[-1]):
        name = preview.camera_name(frame)
        if marks := [Mark(tag[0], tag[2], tag[3], known.get(tag)) for tag in tags if tag[1] == name]:
            try:
                cameras.append(TaggedCamera(name, frame, _size(frame.path), marks))
            except DriveLeoError:  # The player says why.
                continue
    return cameras
