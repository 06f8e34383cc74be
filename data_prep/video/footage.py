"""Recordings, which are video files or folders of images, and the frames taken from them."""

import bisect
import statistics
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.media.images import check_image, fitted_size, image_size, read_image
from drive_leo.media.jpeg import is_saved, save_jpeg
from drive_leo.scenes import FRONT_CAMERA, Frame

from ..common.clocks import Instant

STATIC_SHARE = 0.01
_CHANGED_LEVELS = 10


@dataclass(frozen=True)
class Footage:
    """`name` is its path within the source. `images` is empty for a video.

    Images are `image_rate` a second, unless `stamps` has each one's time. `start` is when it began.
    `others` are the cameras that were joined to this one, of which a video began `offset` seconds after it.
    Times are on the first camera's clock. One car's cameras share their `drive` and their `folder`.
    """

    name: str
    path: Path
    images: tuple[Path, ...] = ()
    image_rate: float = 1.0
    camera: str = FRONT_CAMERA
    stream: int = 0
    others: tuple["Footage", ...] = ()
    stamps: tuple[float, ...] = ()
    start: Instant | None = None
    offset: float = 0.0
    drive: str = ""
    folder: str = "."

    @property
    def cameras(self) -> tuple["Footage", ...]:
        return (self, *self.others)

    @property
    def info(self) -> video.VideoInfo:
        return video.probe(self.path, self.stream)

    @property
    def last(self) -> float:
        """When its last frame appears, on its own clock."""
        if not self.images:
            return self.info.last
        return self.stamps[-1] if self.stamps else (len(self.images) - 1) / self.image_rate

    @cached_property
    def step(self) -> float:
        """The usual seconds from one image to the next."""
        steps = [later - earlier for earlier, later in pairwise(self.stamps) if later > earlier]
        return statistics.median_low(steps) if steps else 1 / self.image_rate

    @cached_property
    def stretches(self) -> list[tuple[float, float]]:
        """The first and last time of each stretch in which every camera has pictures."""
        if not self.stamps:
            first = max(one.offset for one in self.cameras)
            last = min(one.offset + one.last for one in self.cameras)
            return [(first, last)] * (first <= last)
        breaks = [pair for pair in pairwise(self.stamps) if pair[1] - pair[0] > max(0.5, 2.5 * self.step)]
        edges = [self.stamps[0], *(time for pair in breaks for time in pair), self.last]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def stretch_at(self, time: float) -> tuple[float, float] | None:
        """The last one to begin by `time`."""
        place = bisect.bisect_right(
            self.stretches, time + video.TIME_TOLERANCE, key=lambda stretch: stretch[0]
        )
        return self.stretches[place - 1] if place else None

    def own_time(self, time: float) -> float:
        return max(0.0, round(time - self.offset, 3))

    def pixels(self, max_side: int | None) -> int:
        info = None if self.images else self.info
        width, height = fitted_size(
            (info.width, info.height) if info else image_size(self.images[0]), max_side
        )
        return width * height

    def check_time(self, time: float) -> None:
        """Refuse a time at which some camera has no picture."""
        for one in self.cameras:
            if not one.images:
                video.check_time(one.path, one.own_time(time), one.stream)
            elif one.own_time(time) >= one.last + one.step:
                raise DriveLeoError(
                    f"{one.path} ends at {one.last:g} s, before {time:g} s; give a time within it."
                )
        stretch = self.stretch_at(time)
        if stretch is None or (self.stamps and time > stretch[1] + self.step):
            raise DriveLeoError(
                f"{self.path} or a camera beside it has no picture at {time:g} s; give another time."
            )

    def image_at(self, time: float) -> Path:
        time = self.own_time(time) + video.TIME_TOLERANCE
        place = bisect.bisect_right(self.stamps, time) - 1 if self.stamps else int(time * self.image_rate)
        return self.images[min(place, len(self.images) - 1)]

    @cached_property
    def _frame_folders(self) -> dict[tuple[Path, int | None], Path]:
        return {}

    def frame_folder(self, folder: Path, max_side: int | None) -> Path:
        """A video's, whose name takes reading all of it."""
        if (folder, max_side) not in self._frame_folders:
            self._frame_folders[folder, max_side] = video.frame_folder(
                self.path, folder, max_side, self.stream
            )
        return self._frame_folders[folder, max_side]

    def frame_path(self, time: float, folder: Path, max_side: int | None) -> Path:
        """Images are used where they lie, unless they must be scaled."""
        if not self.images:
            return self.frame_folder(folder, max_side) / video.frame_name(self.own_time(time))
        image = self.image_at(time)
        if max_side is None:
            return image
        return folder / self.path.name / f"{video.frame_folder(image, folder, max_side).name}.jpg"

    def save(
        self, times: Sequence[float], folder: Path, max_side: int | None, decoder: video.Decoder
    ) -> Generator[Frame | DriveLeoError, None, None]:
        """A frame for each of the rising times, or the error where an image or a stretch of video is bad."""
        if not self.images:
            target, own = self.frame_folder(folder, max_side), list(map(self.own_time, times))
            decoder = partial(video.frames_or_damage, stream=self.stream) if self.stream else decoder
            with closing(video.save_frames_or_damage(self.path, own, target, max_side, decoder)) as frames:
                for time, frame in zip(times, frames, strict=True):
                    yield replace(frame, time=time, camera=self.camera) if isinstance(frame, Frame) else frame
        for time in times if self.images else ():
            target = self.frame_path(time, folder, max_side)
            try:
                if max_side is None:
                    check_image(target)
                elif not is_saved(target):
                    image = read_image(self.image_at(time))
                    save_jpeg(image.resize(fitted_size(image.size, max_side)), target)
                yield Frame(str(target), time, self.camera)
            except DriveLeoError as error:
                yield error


def is_static(images: Sequence[Image.Image]) -> bool:
    """Whether hardly any of the picture changes. Blurring hides noise and a burnt-in clock."""
    import cv2
    import numpy as np

    small = [image.convert("L").resize((160, 96)) for image in images]
    first, *rest = (cv2.GaussianBlur(np.asarray(image), (5, 5), 0) for image in small)
    shares = [np.mean(cv2.absdiff(first, image) > _CHANGED_LEVELS) for image in rest]
    return bool(shares) and bool(max(shares) < STATIC_SHARE)
