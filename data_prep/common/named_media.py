"""The frames of what a row or a sample names: pictures, a folder of them, or a video."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.scenes import Frame, Recording, frames_from_images

from .paths import IMAGE_SUFFIXES, Root, in_time_order, is_clutter

WHOLE = (0.0, None)
_CAMERA = re.compile(r"CAM(?:_(?:FRONT|BACK|LEFT|RIGHT))+")


def find_media(root: Root, bases: list[str], name: str) -> list[str]:
    """The file that `name` means, or the pictures of the folder that it means, in time order."""
    if re.match(r"https?://", name, re.IGNORECASE):
        raise DriveLeoError(
            f"{name[:80]!r} is an address, and none is fetched; download it and give its path."
        )
    name = name.removeprefix("file://")
    for base in [] if name.lower().endswith(IMAGE_SUFFIXES) else bases:
        if os.path.isdir(folder := os.path.join(base, name.replace("\\", "/"))):
            inside = (path for path in Path(folder).iterdir() if not is_clutter(path.name))
            pictures = in_time_order(path for path in inside if path.suffix.lower() in IMAGE_SUFFIXES)
            if not pictures:
                raise DriveLeoError(f"the folder {name!r} holds no pictures; name a picture or a video.")
            return [root.require([base], f"{name}/{path.name}") for path in pictures]
    return [root.require(bases, name)]


def picture_frames(paths: Sequence[str]) -> tuple[Frame, ...]:
    """nuScenes' images of one moment are known by their folders; others are in time order."""
    cameras = [os.path.basename(os.path.dirname(path)) for path in paths]
    if len(set(cameras)) == len(paths) > 1 and all(map(_CAMERA.fullmatch, cameras)):
        return tuple(Frame(path, 0.0, camera) for path, camera in zip(paths, cameras, strict=True))
    return frames_from_images(paths)


def video_frames(
    path: str,
    folder: Path,
    end: float | None = None,
    count: int = video.CLIP_FRAMES,
    stretch: tuple[float, float | None] = WHOLE,
) -> tuple[tuple[Frame, ...], Recording]:
    """Saves the frames at 1 Hz that lead up to `end`, or else frames spread over a stretch."""
    if end is None:
        first, last = stretch[0], video.last_time(path)
        if first > last:
            raise DriveLeoError(f"{path} ends at {last:g} s, before {first:g} s; give times within it.")
        last = last if stretch[1] is None else min(last, stretch[1])
        times = [round(last - (last - first) * back / max(1, count - 1), 3) + 0.0 for back in range(count)]
        frames = tuple(video.save_frames(path, times, folder, lasting=True))
    else:
        frames = video.save_clip(path, end, folder, frames=count, lasting=True)
    return frames, Recording(path, frames[0].time, frames[-1].time)


def is_one_video(paths: Sequence[str]) -> bool:
    if len(paths) > 1 and any(map(video.is_video, paths)):
        raise DriveLeoError("it names a video beside other files, but a scene is one clip; keep one.")
    return any(map(video.is_video, paths))
