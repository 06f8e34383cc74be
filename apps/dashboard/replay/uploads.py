"""A visitor's own video or images: taken in parts, then a scene that ends wherever the playhead is."""

import hashlib
import math
import mimetypes
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from drive_leo.data_prep.common.paths import in_time_order
from drive_leo.errors import DriveLeoError
from drive_leo.media import preview, video
from drive_leo.progress import clock
from drive_leo.scenes import Frame, Scene, frames_from_images
from drive_leo.storage.files import file_digest, writing_to

from ..background import Loading

MAX_MEGABYTES = 1000
MAX_MINUTES = 10
MAX_IMAGES = 120
LIMITS = (
    f"One video of up to {MAX_MINUTES} minutes, or up to {MAX_IMAGES} images; {MAX_MEGABYTES:,} MB in all."
)
LARGEST_PART = 2**24
_STRIP_FRAMES = 8
_KEPT_SECONDS = 3600
_LONG_GAP = 2.0
# Decoding a large picture takes hundreds of megabytes, so visitors take turns.
_PREPARING = threading.Semaphore(2)


class SentFile(BaseModel):
    name: str
    size: NonNegativeInt


def _check(files: Sequence[SentFile]) -> None:
    """All that can be refused before a byte is sent."""
    if not files:
        raise DriveLeoError(f"No file was uploaded. {LIMITS}")
    for file in files:
        if not file.size:
            raise DriveLeoError(f"{file.name} is empty; upload a video or an image.")
        if (mimetypes.guess_type(file.name)[0] or "").startswith("video/") and not video.is_video(file.name):
            raise DriveLeoError(
                f"{file.name} is a video in a format that is not read ({Path(file.name).suffix}); "
                "convert it with `ffmpeg -i FILE NEW.mp4`, and upload that."
            )
    if len(files) > 1 and any(video.is_video(file.name) for file in files):
        raise DriveLeoError(f"A video must be uploaded by itself. {LIMITS}")
    if len(files) > MAX_IMAGES or sum(file.size for file in files) > MAX_MEGABYTES * 10**6:
        raise DriveLeoError(f"The upload is too large. {LIMITS}")


def _file_name(name: str) -> str:
    """Its owner's name for it, as far as any disk can hold that inside one folder."""
    plain = re.sub(r"[/\\\0]", "_", name).encode(errors="replace")[-200:].decode(errors="ignore")
    return plain if plain.strip(". ") else "upload"


def _tenths(seconds: float) -> float:
    """The playhead moves in tenths of a second, so `ask --at` can be given the time on the page."""
    return math.floor(seconds * 10 + 0.01) / 10


class Upload:
    """`scene` is for the player, and `clip` for the model. `notes` says what the files lack.

    What is made of the files goes in `folder`. `report` is told the share that is ready.
    """

    def __init__(self, files: Sequence[Path], folder: Path, report: Callable[[float], object]) -> None:
        self._folder, self._paths = folder, in_time_order(files)
        self.preview = folder / "preview.mp4"
        self.is_video = video.is_video(self._paths[0])
        self.notes: list[str] = []
        with self._plain_names():
            frames = self._read_video(report) if self.is_video else self._read_images()
        more = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
        self.scene = Scene(self._paths[0].name + more, frames)
        self._digest = hashlib.sha256("".join(map(file_digest, self._paths)).encode()).hexdigest()[:8]
        self.last = frames[-1].time
        # A video opens on its first whole clip, and images on the last of them.
        self.start_at = (
            min(self.last, (video.CLIP_FRAMES - 1) / video.CLIP_RATE) if self.is_video else self.last
        )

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
        if info.cut_short:
            self.notes.append(
                f"{path.name} was cut short: {info.duration:.1f} s of the {info.promised:.1f} s "
                "in its header are there."
            )

        def pictures() -> Iterator[preview.TimedPicture]:
            before, gaps = 0.0, []
            for second, picture in video.iter_frames(path, max_side=preview.VIDEO_SIDE):
                report(second / info.duration)
                if second - before > max(_LONG_GAP, 3 / info.rate):
                    gaps.append(f"{clock(before)} to {clock(second)}")
                before = second
                yield second, picture
            if gaps:
                self.notes.append(f"{path.name} has no sound picture from {', '.join(gaps[:5])}.")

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
    """Files that come as one run of bytes, in a folder of their own. `upload` is set once all is there."""

    def __init__(self, files: Sequence[SentFile], parent: Path) -> None:
        _check(files)
        self._folder = Path(tempfile.mkdtemp(prefix="upload-", dir=parent))
        self._sizes = {
            self._folder / str(n) / _file_name(file.name): file.size for n, file in enumerate(files)
        }
        self._writing = threading.Lock()
        self.received, self.share, self.wanted_at = 0, 0.0, time.monotonic()
        self.upload: Loading[Upload] | None = None

    def add(self, offset: int, content: bytes | bytearray) -> None:
        """A part that does not follow the last is one that was sent twice."""
        with self._writing, writing_to("The upload"):
            if offset != self.received or self.upload:
                return
            start = 0
            for path, size in self._sizes.items():
                if own := content[max(0, start - offset) : max(0, start + size - offset)]:
                    path.parent.mkdir(exist_ok=True)
                    with path.open("ab") as file:
                        file.write(own)
                start += size
            self.received = min(start, offset + len(content))
            if self.received == start:
                self.upload = Loading(self._prepare)

    def _prepare(self) -> Upload:
        try:
            with _PREPARING:
                return Upload(list(self._sizes), self._folder, lambda share: setattr(self, "share", share))
        except BaseException:
            self.delete()
            raise

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Uploads:
    """Every page's upload, under a random name that only its page knows."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._arrivals: dict[str, Arrival] = {}
        self._lock = threading.Lock()

    def _wanted(self, name: str | None) -> Arrival | None:
        if arrival := self._arrivals.get(name or ""):
            arrival.wanted_at = time.monotonic()
        return arrival

    def take(self, name: str, files: Sequence[SentFile]) -> Arrival:
        with self._lock:
            return self._wanted(name) or self._arrivals.setdefault(name, Arrival(files, self._folder))

    def add(self, name: str, offset: int, content: bytes | bytearray) -> int | None:
        """How many bytes have come in all; None if the files must be announced again, as after a restart."""
        if (arrival := self._wanted(name)) is None:
            return None
        arrival.add(offset, content)
        return arrival.received

    def get(self, name: str | None) -> Upload | None:
        arrival = self._wanted(name)
        return arrival.upload.value if arrival and arrival.upload else None

    def discard(self, name: str) -> None:
        """One that is being prepared is left to `discard_unwanted`."""
        arrival = self._arrivals.get(name)
        if arrival and not (arrival.upload and arrival.upload.under_way):
            self._arrivals.pop(name, None)
            arrival.delete()

    def discard_unwanted(self) -> None:
        for name, arrival in list(self._arrivals.items()):
            if time.monotonic() - arrival.wanted_at > _KEPT_SECONDS:
                self.discard(name)
