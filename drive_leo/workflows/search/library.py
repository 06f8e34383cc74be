"""All of a search's recordings. Their moments are numbered through, by recording and then by time."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import fields, replace
from functools import cache, cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame, Scene
from drive_leo.storage.files import StrPath
from drive_leo.workflows.search.recordings import Camera, Clip, File, Keys, Recording

_MARGIN_SECONDS = 1.0
_MOMENTS_A_PART = 120


class Part(NamedTuple):
    """Some moments of one recording: their numbers, and the recording with those alone."""

    moments: list[int]
    recording: Recording


class Library:
    """`clip` is what a moment's scene holds."""

    def __init__(self, recordings: Iterable[Recording], clip: Clip) -> None:
        self.clip, self.recordings, count = clip, list[Recording](), 0
        for one in recordings:
            if one.times:
                self.recordings.append(replace(one, moments=range(count, count := count + len(one.times))))
        self.starts = np.array([one.moments.start for one in self.recordings], np.intp)
        self.times = np.fromiter(chain.from_iterable(one.times for one in self.recordings), np.float64)
        self.every = max((one.every for one in self.recordings), default=1.0)

    def __len__(self) -> int:
        return len(self.times)

    def recording_of(self, moment: int) -> Recording:
        if not 0 <= moment < len(self):
            raise DriveLeoError(f"There is no moment {moment}; give 0 to {len(self) - 1}.")
        return self.recordings[int(self.starts.searchsorted(moment, "right")) - 1]

    def scene_id(self, moment: int) -> str:
        return self.recording_of(moment).scene_id(self.times[moment])

    def file(self, moment: int) -> str | None:
        """The image that a moment is, unless it is of a video."""
        recording = self.recording_of(moment)
        image = None if recording.video else recording.cameras[0].image_at(self.times[moment])
        return image.path if image else None

    @cached_property
    def picture_keys(self) -> Keys:
        """[moments, cameras]. A recording with fewer cameras than another repeats its own."""
        keys = np.zeros((len(self), max((len(one.cameras) for one in self.recordings), default=1)), np.int64)
        for one in self.recordings:
            own = np.stack([one.picture_keys(camera) for camera in one.cameras], 1)
            keys[one.moments.start : one.moments.stop] = own[:, np.arange(keys.shape[1]) % own.shape[1]]
        return keys

    def clip_keys(self, clip: Clip) -> Keys:
        return np.concatenate([one.clip_keys(clip) for one in self.recordings])

    def parts(self, moments: Iterable[int], clip: Clip, ranks: int = 1) -> list[Part]:
        """Runs of the rising moments, several for each rank. A video that cannot be sought in is one run."""
        listed, parts = list(map(int, moments)), []
        most = _MOMENTS_A_PART if ranks == 1 else min(_MOMENTS_A_PART, len(listed) // (4 * ranks) + 1)
        owners = iter(self.starts.searchsorted(listed, "right") - 1)
        for owner, group in groupby(listed, lambda _: next(owners)):
            recording, own = self.recordings[owner], list(group)
            size = most if recording.seekable else len(own)
            for run in (own[at : at + size] for at in range(0, len(own), size)):
                parts.append(
                    Part(run, recording.part([each - recording.moments.start for each in run], clip))
                )
        return parts

    def scenes(self, moments: Iterable[int], folder: StrPath) -> Iterator[Scene]:
        """Of the rising moments. Frames of videos are saved under `folder`, unless they are there."""

        def cut(part: Part) -> list[Scene | DriveLeoError]:
            return list(part.recording.scenes(self.clip, Path(os.path.abspath(folder))))

        pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
        try:
            for scene in chain.from_iterable(pool.map(cut, self.parts(moments, self.clip))):
                if isinstance(scene, DriveLeoError):
                    raise scene
                yield scene
        finally:
            pool.shutdown(cancel_futures=True)

    def scene(self, moment: int, folder: StrPath) -> Scene:
        self.recording_of(moment)
        (scene,) = self.scenes([moment], folder)
        return scene

    def pictures(self, moments: Iterable[int], side: int) -> Iterator[Image.Image]:
        """The first camera's, of the rising moments, within `side` pixels."""
        for _, recording in self.parts(moments, Clip()):
            with closing(recording.pictures(recording.cameras[0], recording.times, side)) as pictures:
                for picture in pictures:
                    if isinstance(picture, DriveLeoError):
                        raise picture
                    yield picture

    def picture(self, moment: int, side: int) -> Image.Image:
        self.recording_of(moment)
        (picture,) = self.pictures([moment], side)
        return picture

    def with_margin(self, places: range) -> tuple[float, float]:
        """The seconds from a little before some moments of one recording to a little after."""
        first, last = (float(self.times[places[end]]) for end in (0, -1))
        return max(0.0, first - _MARGIN_SECONDS), min(
            last + _MARGIN_SECONDS, self.recording_of(places[0]).last
        )

    def stretch(self, places: range) -> Scene:
        """To play: some moments of one recording, with a little on each side. Only images give it frames."""
        recording, (start, end) = self.recording_of(places[0]), self.with_margin(places)
        frames = [
            Frame(camera.files[place].unchanged(), camera.shown_at[place], camera.name)
            for camera in (() if recording.video else recording.cameras)
            for place in range(bisect_left(camera.shown_at, start), bisect_right(camera.shown_at, end))
            if camera.shown_at[place] not in recording.left_out
        ]
        if recording.video and not recording.cameras[0].shown_at:
            recording.cameras[0].files[0].unchanged()
        frames.sort(key=lambda frame: frame.time)
        return recording.scene(float(self.times[places[0]]), tuple(frames), start, end)

    def without(self, moments: Collection[int]) -> "Library":
        def rest(one: Recording) -> Recording:
            gone = {time for moment, time in zip(one.moments, one.times, strict=True) if moment in moments}
            times = tuple(time for time in one.times if time not in gone)
            return replace(one, times=times, left_out=tuple(sorted({*one.left_out, *gone})))

        return Library(map(rest, self.recordings), self.clip) if moments else self

    def stored(self, folder: Path) -> dict[str, Any]:
        """As JSON, with paths from `folder`."""

        def camera(one: Camera) -> dict[str, Any]:
            return vars(one) | {"files": [(near(file.path), *file[1:]) for file in one.files]}

        def recording(one: Recording) -> dict[str, Any]:
            plain = {each.name: getattr(one, each.name) for each in fields(one) if each.name != "moments"}
            return plain | {"cameras": list(map(camera, one.cameras)), "video": one.video and near(one.video)}

        near = _moved(lambda parent: os.path.relpath(parent, folder))
        return {"clip": self.clip, "recordings": list(map(recording, self.recordings))}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], folder: Path) -> "Library":
        def camera(one: dict[str, Any]) -> Camera:
            files = tuple(File(whole(path), *rest) for path, *rest in one["files"])
            return replace(Camera(**one), files=files, shown_at=tuple(one["shown_at"]))

        def recording(one: dict[str, Any]) -> Recording:
            cameras, video = tuple(map(camera, one["cameras"])), one["video"] and whole(one["video"])
            times, left_out = tuple(one["times"]), tuple(one["left_out"])
            return replace(Recording(**one), cameras=cameras, video=video, times=times, left_out=left_out)

        whole = _moved(lambda parent: os.path.normpath(os.path.join(folder, parent)))
        return cls(map(recording, stored["recordings"]), Clip(*stored["clip"]))


def _moved(move: Callable[[str], str]) -> Callable[[str], str]:
    """Rewrites paths by their folders, of which there are few."""
    remembered = cache(move)
    return lambda path: os.path.join(remembered(os.path.dirname(path)), os.path.basename(path))
