"""Whatever a caller has of a clip, as frames."""

import os
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import Picture, check_shape, upright_rgb
from drive_leo.prompts.frames import AnyFrame
from drive_leo.scenes import Frame, Scene


def _from_array(value: Any, name: str) -> Image.Image:
    array = np.asarray(value)
    channels = array.shape[2:]
    if array.dtype != np.uint8 or array.ndim < 2 or channels not in ((), (1,), (3,), (4,)) or not array.size:
        raise DriveLeoError(
            f"{name} is an array of {array.dtype} shaped {list(array.shape)}; give uint8 RGB from 0 to 255, "
            "shaped [height, width, 3]."
        )
    return Image.fromarray(array[..., 0] if channels == (1,) else array)


def _frame(value: Any, second: int) -> AnyFrame:
    if isinstance(value, Picture):
        check_shape(value.image.size, f"Picture {second + 1}")
    if isinstance(value, Frame | Picture):
        if not isinstance(value.path, str | os.PathLike) or not isinstance(value.time, Real):
            raise DriveLeoError(f"Frame {second + 1} needs a path and a time in seconds; give those.")
        if not isinstance(value.camera, str):
            raise DriveLeoError(f"Frame {second + 1}'s camera is not text; give a name, such as 'front'.")
        return value
    if isinstance(value, str | os.PathLike):
        return Frame(os.path.abspath(os.path.expanduser(value)), float(second))
    name = f"Picture {second + 1}"
    if not isinstance(value, Image.Image) and not hasattr(value, "__array__"):
        raise DriveLeoError(f"{name} is a {type(value).__name__}; give a path, a PIL image or an array.")
    image = value if isinstance(value, Image.Image) else _from_array(value, name)
    check_shape(image.size, name)
    return Picture(upright_rgb(image), float(second), path=name.lower())


def as_frames(media: Any) -> tuple[AnyFrame, ...]:
    """A Scene; or paths, PIL images, arrays or frames in time order, a second apart; or just one of those."""
    media = media.frames if isinstance(media, Scene) else media
    several = (
        isinstance(media, Iterable) and not isinstance(media, str | bytes) and getattr(media, "ndim", 4) == 4
    )
    return tuple(_frame(value, second) for second, value in enumerate(media if several else [media]))
