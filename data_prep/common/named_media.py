"""The frames of what a row or a sample names: pictures, a folder of them, or a video."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.scenes import FRONT_CAMERA, Frame, Recording

from .camera_names import picture_cameras
from .image_times import listed_stamps, named_stamps, time_list
from .paths import IMAGE_SUFFIXES, Root, in_time_order, is_clutter

WHOLE = (0.0, None)
_CAMERA = re.compile(r"CAM(?:_(?:FRONT|BACK|LEFT|RIGHT))+")


def _pictures_in(folder: Path) -> list[Path]:
    inside = (path for path in folder.iterdir() if not is_clutter(path.name))
    return in_time_order(path for path in inside if path.suffix.lower() in IMAGE_SUFFIXES)


def is_picture(value: object) -> bool:
    """Whether a cell or a key names a picture, or is a list of such names."""
    if isinstance(value, list):
        return bool(value) and all(map(is_picture, value))
    return isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES) and "://" not in value


def find_media(root: Root, bases: list[str], name: str) -> list[str]:
    """The file that `name` means, or the pictures of the folder that it means, in time order."""
    if re.match(r"https?://", name, re.IGNORECASE):
        raise DriveLeoError(
            f"{name[:80]!r} is an address, and none is fetched; download it and give its path."
        )
    name = name.removeprefix("file://")
    for base in [] if name.lower().endswith(IMAGE_SUFFIXES) else bases:
        if os.path.isdir(folder := os.path.join(base, name.replace("\\", "/"))):
            if not (pictures := _pictures_in(Path(folder))):
                raise DriveLeoError(f"the folder {name!r} holds no pictures; name a picture or a video.")
            return [root.require([base], f"{name}/{path.name}") for path in pictures]
    return [root.require(bases, name)]


def cameras_of(paths: Sequence[str]) -> list[str] | None:
    """Each picture's camera, where the paths tell. nuScenes' folders keep their names."""
    folders = [os.path.basename(os.path.dirname(path)) for path in paths]
    if all(map(_CAMERA.fullmatch, folders)) and set(folders) - {"CAM_FRONT"}:
        return folders
    return picture_cameras(paths) if len(paths) > 1 else None


class PictureClock:
    """When pictures were taken, by a list of times in their folder, or by their names."""

    def __init__(self) -> None:
        self._listed = lru_cache(maxsize=64)(self._list)

    @staticmethod
    def _list(folder: Path) -> dict[Path, float]:
        pictures = _pictures_in(folder) if (listing := time_list(folder)) else []
        return dict(zip(pictures, listed_stamps(listing, pictures).seconds, strict=True)) if listing else {}

    def seconds(self, names: Sequence[str]) -> Sequence[float] | None:
        """From the first, unless they are not known, or do not rise."""
        if len(paths := list(map(Path, names))) < 2:
            return None
        listed = self._listed(paths[0].parent)
        if all(path in listed for path in paths):
            times = [round(listed[path] - listed[paths[0]], 3) for path in paths]
            return times if all(earlier < later for earlier, later in pairwise(times)) else None
        return stamps.seconds if (stamps := named_stamps(paths)) else None

    def frames(
        self, paths: Sequence[str], cameras: Sequence[str] | None = None, step: float | None = None
    ) -> tuple[list[Frame], bool]:
        """In the order given, and whether anything told how far apart they are.

        Each camera's pictures are in time order, and every camera's last is of the last moment.
        """
        cameras = cameras or [FRONT_CAMERA] * len(paths)
        series: dict[str, list[str]] = {}
        for camera, path in zip(cameras, paths, strict=True):
            series.setdefault(camera, []).append(path)
        longest = max(series.values(), key=len, default=[])
        known = None if step else self.seconds(longest)
        times = known or [round(place * (step or 1.0), 3) for place in range(len(longest))]
        clocks = {camera: iter(times[-len(own) :]) for camera, own in series.items()}
        frames = [Frame(path, next(clocks[one]), one) for one, path in zip(cameras, paths, strict=True)]
        return frames, bool(known or step) or len(longest) < 2


def by_time(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    return tuple(sorted(frames, key=lambda frame: frame.time))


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
