"""The settings by which recordings are cut, and the times of the clips that they give."""

import bisect
import math
from dataclasses import dataclass

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.media import video

from .cameras import chosen_cameras
from .footage import Footage

MAX_CLIP_FRAMES = 1000
MAX_RATE = 100


@typed_call
@dataclass(frozen=True)
class Cutting:
    """How clips are cut. `rate` and `image_rate` are in Hz; `every` defaults to clips that just touch.

    `cameras` is `all`, or names with commas between. With `from_start`, clips end from 0 s on, so the
    first ones have fewer frames. Without `image_rate`, images go by their timestamps, or are 1 s apart.
    """

    frames: int = video.CLIP_FRAMES
    rate: float = video.CLIP_RATE
    every: float | None = None
    max_side: int | None = None
    limit: int | None = None
    skip_static: bool = False
    decoder: str = "pyav"
    drive: str = "file"
    image_rate: float | None = None
    workers: int | None = None
    cameras: str | None = None
    with_images: bool = False
    from_start: bool = False

    def __post_init__(self) -> None:
        ranges = {"frames": (1, MAX_CLIP_FRAMES), "rate": (0.001, MAX_RATE), "every": (1 / MAX_RATE, 10**6)}
        ranges |= {
            "max_side": (16, 10**5),
            "limit": (1, 10**9),
            "image_rate": (0.001, 1000),
            "workers": (1, 256),
        }
        for name, (low, high) in ranges.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise DriveLeoError(f"--{name.replace('_', '-')} is {value}; give {low:g} to {high:,}.")
        for name, choices in (("decoder", ("pyav", "decord")), ("drive", ("file", "folder"))):
            if getattr(self, name) not in choices:
                raise DriveLeoError(f"--{name} is {getattr(self, name)!r}; give {' or '.join(choices)}.")
        if self.skip_static and self.frames < 2:
            raise DriveLeoError("--skip-static compares a clip's frames; give --frames 2 or more.")
        if self.cameras is not None:
            chosen_cameras(self.cameras)

    def drive_of(self, footage: Footage) -> str:
        return footage.drive if self.drive == "file" else footage.folder

    def _stamps(self, footage: Footage, first: float, last: float) -> tuple[float, ...]:
        """Images that are hardly closer than a clip's frames are taken one by one, so that none repeats."""
        if footage.step * self.rate <= 2 / 3:
            return ()
        start = bisect.bisect_left(footage.stamps, first - video.TIME_TOLERANCE)
        return footage.stamps[start : bisect.bisect_right(footage.stamps, last + video.TIME_TOLERANCE)]

    def ends(self, footage: Footage) -> list[float]:
        """When its regular clips end. A stretch shorter than a clip gives one that ends on its last frame."""
        ends: list[float] = []
        before = 0 if self.from_start else self.frames - 1
        for start, last in footage.stretches:
            if stamps := self._stamps(footage, start, last):
                stride = max(1, round(self.every / footage.step)) if self.every else self.frames
                ends += stamps[before::stride] or stamps[-1:]
                continue
            first, step = start + before / self.rate, self.every or self.frames / self.rate
            count = math.floor((last + video.TIME_TOLERANCE - first) / step) + 1
            ends += [round(first + index * step, 3) for index in range(count)] or [round(last, 3)]
        return ends

    def clip(self, footage: Footage, end: float) -> list[float]:
        """The times of the frames of the clip that ends at `end`. It never reaches across a gap."""
        start, _ = footage.stretch_at(end) or (end, end)
        if stamps := self._stamps(footage, max(start, end - 3 * self.frames * footage.step), end):
            return sorted(set(stamps[-self.frames :]))
        times = video.clip_times(end, self.frames, self.rate)
        return sorted({time for time in times if time >= start - video.TIME_TOLERANCE})
