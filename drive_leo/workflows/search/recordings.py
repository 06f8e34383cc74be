"""A recording that a search has seen: what it holds, by content, and its pictures and scenes on demand."""

import os
import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from drive_leo.data_prep.video.decord_frames import decord_frames_at
from drive_leo.errors import DriveLeoError, WriteError
from drive_leo.media import video
from drive_leo.media.images import check_image, fitted_size, read_image
from drive_leo.media.jpeg import is_saved, save_jpeg
from drive_leo.media.video import Decoder
from drive_leo.scenes import Frame, Scene
from drive_leo.scenes import Recording as Played
from drive_leo.storage.digests import CLOCK_TICK_NS, content_digest, digest_of

Keys = NDArray[np.int64]
Made = TypeVar("Made")


class Clip(NamedTuple):
    """The frames that end on a moment: how many, how many a second, and within how many pixels."""

    frames: int = 1
    rate: float = video.CLIP_RATE
    max_side: int | None = None

    def times(self, end: float) -> list[float]:
        return video.clip_times(end, self.frames, self.rate)


class File(NamedTuple):
    """While its `stamp` is the same, a file is not read again: hours of video would take minutes."""

    path: str
    digest: str
    stamp: str = ""

    def now(self) -> "File":
        try:
            status = os.stat(self.path)
            stamp = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
            if stamp == self.stamp:
                return self
            settled = time.time_ns() - status.st_ctime_ns > CLOCK_TICK_NS
            return File(self.path, content_digest(self.path)[:20], stamp * settled)
        except OSError as error:
            raise DriveLeoError(f"{self.path} cannot be read ({error.strerror}); put it back.") from None

    def unchanged(self) -> str:
        """Its path, if it still holds what was searched. An upgraded search has no digests."""
        if self.digest and self.now().digest != self.digest:
            raise DriveLeoError(f"{self.path} has changed since it was searched; run the search again.")
        return self.path


@dataclass(frozen=True)
class Camera:
    """One video that starts `offset` seconds into its recording, or else an image for each of `shown_at`."""

    name: str
    files: tuple[File, ...]
    shown_at: tuple[float, ...] = ()
    stream: int = 0
    offset: float = 0.0

    def image_at(self, moment: float) -> File | None:
        place = bisect_right(self.shown_at, moment + video.TIME_TOLERANCE) - 1
        near = place >= 0 and moment - self.shown_at[place] <= video.TIME_TOLERANCE
        return self.files[place] if near else None

    def own_time(self, moment: float) -> float:
        return round(moment - self.offset, 3)

    def shows(self, moment: float) -> bool:
        return self.image_at(moment) is not None if self.shown_at else self.own_time(moment) >= 0


def image_key(digest: str) -> int:
    return int(digest[:15] or "0", 16)


def _key(value: object) -> int:
    return int(digest_of(value)[:16], 16) >> 2


@dataclass(frozen=True)
class Recording:
    """`times` are its moments, `every` seconds apart but for those `left_out`, and `moments` their numbers.

    `video` is what a player can show of it, and `last` the time of its last picture. Images with times of
    their own, about `step` apart, make a clip one by one.
    """

    name: str
    drive: str
    cameras: tuple[Camera, ...]
    times: tuple[float, ...]
    every: float
    last: float
    video: str | None = None
    seekable: bool = True
    decoder: str = "pyav"
    left_out: tuple[float, ...] = ()
    step: float | None = None
    moments: range = range(0)

    @property
    def content(self) -> str:
        return digest_of([(one.stream, [file.digest for file in one.files]) for one in self.cameras])

    @property
    def place(self) -> tuple[str, int]:
        """Its first file, and the stream within that."""
        return self.video or self.cameras[0].files[0].path, self.cameras[0].stream

    def lies_in(self, source: Path) -> bool:
        return Path(self.place[0]).is_relative_to(source)

    def scene_id(self, moment: float) -> str:
        return f"{self.name}@{f'{moment:.3f}'.rstrip('0').rstrip('.')}s"

    def _decoded(self, camera: Camera) -> list[object]:
        return [camera.files[0].digest, camera.stream, self.decoder, video.DECODING_VERSION]

    def picture_keys(self, camera: Camera) -> Keys:
        """For each moment, a number that stands for what the camera shows, wherever its files lie."""
        if camera.shown_at:
            images = (camera.image_at(moment) for moment in self.times)
            return np.array([image_key(one.digest) if one else 0 for one in images], np.int64)
        return _key(self._decoded(camera)) + _milliseconds(np.subtract(self.times, camera.offset))

    def clip_keys(self, clip: Clip) -> Keys:
        """The same for all that a model is shown of each moment."""
        if not any(one.shown_at for one in self.cameras):
            shown = [(one.name, one.offset, self._decoded(one)) for one in self.cameras]
            return _key([shown, clip]) + _milliseconds(self.times)

        def key(end: float) -> int:
            shown = [
                (one.name, round(end - at, 3), (one.image_at(at) or one.files[0]).digest)
                + (at,) * (not one.shown_at)
                for at in self.clip_times(end, clip)
                for one in self.cameras
            ]
            return _key([shown, clip.max_side])

        return np.array(list(map(key, self.times)), np.int64)

    def clip_times(self, end: float, clip: Clip) -> list[float]:
        times: Sequence[float] = clip.times(end)
        if self.step:
            own = self.cameras[0].shown_at
            first, last = (bisect_right(own, end - back) for back in ((clip.frames - 0.5) * self.step, 0))
            times = own[first:last][-clip.frames :]
        return [at for at in times if all(one.shows(at) for one in self.cameras)]

    def part(self, places: Sequence[int], clip: Clip) -> "Recording":
        """Some of its moments with only their own images, which is little to send to another process."""
        times = tuple(self.times[place] for place in places)
        needed = sorted({at for end in times for at in self.clip_times(end, clip)})

        def own(camera: Camera) -> Camera:
            files = tuple(filter(None, map(camera.image_at, needed)))
            return replace(camera, files=files, shown_at=tuple(needed)) if camera.shown_at else camera

        return replace(self, cameras=tuple(map(own, self.cameras)), times=times, left_out=())

    def _decoder(self, camera: Camera) -> Decoder:
        own = partial(video.frames_or_damage, stream=camera.stream)
        chosen: Decoder = decord_frames_at if self.decoder == "decord" else own
        return chosen

    def pictures(
        self, camera: Camera, times: Sequence[float], side: int
    ) -> Generator[Image.Image | DriveLeoError, None, None]:
        """At each of the rising times, the picture within `side` pixels, or why there is none."""

        def image(file: File) -> Image.Image:
            whole = read_image(file.unchanged())
            return whole.resize(fitted_size(whole.size, side), Image.Resampling.BOX)

        def decoded() -> Generator[Image.Image | DriveLeoError, None, None]:
            path = camera.files[0].unchanged()
            yield from self._decoder(camera)(path, list(map(camera.own_time, times)), side)

        yield from _each_time(camera, times, image, decoded)

    def frame_folder(self, camera: Camera, max_side: int | None) -> str:
        """Its name follows the video's content, so that scene files stay right while that does."""
        identity = digest_of([self._decoded(camera), max_side])[:12]
        return f"{Path(camera.files[0].path).stem[:60]}-{identity}"

    def _frames(
        self, camera: Camera, times: Sequence[float], folder: Path, max_side: int | None
    ) -> Generator[str | DriveLeoError, None, None]:
        def image(file: File) -> str:
            if max_side is None:
                check_image(file.unchanged())
                return file.path
            target = folder / f"images-{max_side}" / f"{Path(file.path).stem[:60]}-{file.digest[:12]}.jpg"
            if not is_saved(target):
                whole = read_image(file.unchanged())
                save_jpeg(whole.resize(fitted_size(whole.size, max_side)), target)
            return str(target)

        def saved() -> Generator[str | DriveLeoError, None, None]:
            own, target = list(map(camera.own_time, times)), folder / self.frame_folder(camera, max_side)
            paths = [str(target / video.frame_name(moment)) for moment in own]
            if all(map(is_saved, paths)):  # Then the video may be gone.
                yield from paths
                return
            path, decoder = camera.files[0].unchanged(), self._decoder(camera)
            with closing(video.save_frames_or_damage(path, own, target, max_side, decoder)) as frames:
                yield from (frame.path if isinstance(frame, Frame) else frame for frame in frames)

        yield from _each_time(camera, times, image, saved)

    def scenes(self, clip: Clip, folder: Path) -> Generator[Scene | DriveLeoError, None, None]:
        """Each moment's scene, with frames saved under `folder`. It does without bad earlier ones."""
        times = sorted({at for end in self.times for at in self.clip_times(end, clip)})
        ends, made = set(self.times), dict[float, list[Frame]]()
        with ExitStack() as stack:
            cameras = (self._frames(one, times, folder, clip.max_side) for one in self.cameras)
            saving = [stack.enter_context(closing(frames)) for frames in cameras]
            for end, *paths in zip(times, *saving, strict=True):
                fault = next((path for path in paths if isinstance(path, DriveLeoError)), None)
                if fault is None:
                    made[end] = [Frame(p, end, c.name) for p, c in zip(paths, self.cameras, strict=True)]
                if end in ends:
                    frames = tuple(frame for at in self.clip_times(end, clip) for frame in made.get(at, ()))
                    yield fault or self.scene(end, frames, frames[0].time, end)

    def scene(self, moment: float, frames: tuple[Frame, ...], start: float, end: float) -> Scene:
        played = Played(self.video, start, end) if self.video else None
        return Scene(self.scene_id(moment), frames, (), self.drive, played)


def _milliseconds(times: "Sequence[float] | NDArray[np.float64]") -> Keys:
    return np.asarray(np.rint(np.multiply(times, 1000)), np.int64)


def _or_fault(results: Iterator[Made], count: int) -> Iterator[Made | DriveLeoError]:
    """A fault that ends the results stands for each one that is left."""
    given = 0
    try:
        for result in results:
            given += 1
            yield result
    except WriteError:
        raise
    except DriveLeoError as error:
        yield from [error] * (count - given)


def _each_time(
    camera: Camera,
    times: Sequence[float],
    of_image: Callable[[File], Made],
    of_video: Callable[[], Generator[Made | DriveLeoError, None, None]],
) -> Iterator[Made | DriveLeoError]:
    """An image's fault costs its own time, and a video's all that are left."""
    if camera.shown_at:
        for file in filter(None, map(camera.image_at, times)):
            yield from _or_fault(map(of_image, [file]), 1)
    else:
        with closing(of_video()) as made:
            yield from _or_fault(made, len(times))
