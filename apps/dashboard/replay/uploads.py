"""A visitor's own video or images, as a scene that ends wherever the playhead is."""

import hashlib
import math
import mimetypes
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from drive_leo.data_prep.common.paths import in_time_order
from drive_leo.errors import DriveLeoError
from drive_leo.media import preview, video
from drive_leo.scenes import Frame, Scene, frames_from_images
from drive_leo.storage.files import StrPath, file_digest

from .assistant import Loading

MAX_MEGABYTES = 1000
MAX_MINUTES = 10
MAX_IMAGES = 120
LIMITS = (
    f"One video of up to {MAX_MINUTES} minutes, or up to {MAX_IMAGES} images; {MAX_MEGABYTES:,} MB in all."
)
_STRIP_FRAMES = 8
_KEPT_SECONDS = 3600


def _tenths(seconds: float) -> float:
    """The playhead moves in tenths of a second, so `ask --at` can be given the time on the page."""
    return math.floor(seconds * 10 + 0.01) / 10


class Upload:
    """Copies the files into a folder of its own that `delete` removes.

    `scene` is for the player, and `clip` for the model. `report` is told the share that is ready.
    """

    def __init__(
        self, files: Sequence[StrPath], parent: Path, report: Callable[[float], object] = lambda share: None
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="upload-", dir=parent))
        self.preview = self._folder / "preview.mp4"
        self._paths: list[Path] = []
        try:
            with self._plain_names():
                self._take(in_time_order(map(Path, dict.fromkeys(files))))
                self.is_video = video.is_video(self._paths[0])
                frames = self._read_video(report) if self.is_video else self._read_images()
        except BaseException:
            self.delete()
            raise
        more = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
        self.scene = Scene(self._paths[0].name + more, frames)
        self._digest = hashlib.sha256("".join(map(file_digest, self._paths)).encode()).hexdigest()[:8]
        self.last = frames[-1].time
        # A video opens on its first whole clip, and images on the last of them.
        self.start_at = (
            min(self.last, (video.CLIP_FRAMES - 1) / video.CLIP_RATE) if self.is_video else self.last
        )

    def _take(self, files: Sequence[Path]) -> None:
        for number, file in enumerate(files):
            self._paths.append(self._folder / str(number) / file.name)
            self._paths[-1].parent.mkdir()
            shutil.copyfile(file, self._paths[-1])
        sizes = [path.stat().st_size for path in self._paths]
        if not sizes:
            raise DriveLeoError(f"No file was uploaded. {LIMITS}")
        if 0 in sizes:
            raise DriveLeoError(f"{self._paths[sizes.index(0)]} is empty; upload a video or an image.")
        for path in self._paths:
            if (mimetypes.guess_type(path.name)[0] or "").startswith("video/") and not video.is_video(path):
                raise DriveLeoError(
                    f"{path} is a video in a format that is not read ({path.suffix}); "
                    "convert it with `ffmpeg -i FILE NEW.mp4`, and upload that."
                )
        if len(sizes) > 1 and any(map(video.is_video, self._paths)):
            raise DriveLeoError(f"A video must be uploaded by itself. {LIMITS}")
        if len(sizes) > MAX_IMAGES or sum(sizes) > MAX_MEGABYTES * 10**6:
            raise DriveLeoError(f"The upload is too large. {LIMITS}")

    def _read_images(self) -> tuple[Frame, ...]:
        frames = frames_from_images(self._paths)
        preview.write_scene_video(Scene("upload", frames), self.preview)
        return frames

    def _read_video(self, report: Callable[[float], object]) -> tuple[Frame, ...]:
        path = self._paths[0]
        info = video.probe(path)
        if info.last > 60 * MAX_MINUTES:
            raise DriveLeoError(
                f"{path} lasts over {MAX_MINUTES} minutes; trim it, or use `drive-leo prepare video`."
            )

        def pictures() -> Iterator[preview.TimedPicture]:
            for second, picture in video.iter_frames(path, max_side=preview.VIDEO_SIDE):
                report(second / info.duration)
                yield second, picture

        last = video.last_time(path)
        times = [_tenths(last * step / (_STRIP_FRAMES - 1)) for step in range(_STRIP_FRAMES)]
        frames = tuple(video.save_frames(path, times, self._folder))
        preview.write_video(pictures(), self.preview)
        return frames

    def clip(self, playhead: float) -> Scene:
        """What leads up to the playhead: the clip that `ask --at` would cut, or the images so far."""
        end = min(max(0.0, _tenths(playhead)), self.last)
        if self.is_video:
            with self._plain_names():
                frames = video.save_clip(self._paths[0], end, self._folder)
        else:
            frames = tuple(frame for frame in self.scene.frames if frame.time <= end)
        name = f"{self._paths[0].stem}-{self._digest}"
        return Scene(f"{name}-{round(frames[-1].time * 1000):09d}", frames, drive=name)

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def _plain_names(self) -> Iterator[None]:
        """Messages name a file as its owner knows it, not by where the server put it."""
        try:
            yield
        except DriveLeoError as error:
            message = str(error)
            for path in self._paths:
                message = message.replace(str(path), path.name)
            raise DriveLeoError(message) from None


class Arrival:
    """An upload that is being prepared, or has been. The files that it came in are deleted."""

    def __init__(self, files: Sequence[Path], parent: Path) -> None:
        self.share, self.wanted_at = 0.0, time.monotonic()
        self.upload = Loading(lambda: self._prepare(files, parent))

    def _prepare(self, files: Sequence[Path], parent: Path) -> Upload:
        try:
            return Upload(files, parent, lambda share: setattr(self, "share", share))
        finally:
            for file in files:
                file.unlink(missing_ok=True)


class Uploads:
    """Every page's upload, under a random name that only its page knows."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._arrivals: dict[str, Arrival] = {}

    def take(self, name: str, files: Sequence[Path]) -> Arrival:
        """Asking again under the same name only says how far it has come."""
        if name not in self._arrivals:
            self._arrivals[name] = Arrival(files, self._folder)
        return self._arrivals[name]

    def get(self, name: str | None) -> Upload | None:
        if (arrival := self._arrivals.get(name or "")) is None:
            return None
        arrival.wanted_at = time.monotonic()
        return arrival.upload.value

    def discard(self, name: str) -> None:
        if (arrival := self._arrivals.pop(name, None)) and arrival.upload.value:
            arrival.upload.value.delete()

    def discard_unwanted(self) -> None:
        for name, arrival in list(self._arrivals.items()):
            if arrival.upload.settled.is_set() and time.monotonic() - arrival.wanted_at > _KEPT_SECONDS:
                self.discard(name)
