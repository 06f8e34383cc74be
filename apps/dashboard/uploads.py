"""A visitor's own video or images, as a scene that ends wherever the playhead is."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from drive_leo.data_prep.paths import natural_order
from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath, file_digest
from drive_leo.media import preview, video
from drive_leo.scenes import Frame, Scene, frames_from_images

MAX_MEGABYTES = 1000
MAX_MINUTES = 10
MAX_IMAGES = 120
LIMITS = (
    f"One video of up to {MAX_MINUTES} minutes, or up to {MAX_IMAGES} images; {MAX_MEGABYTES:,} MB in all."
)
_STRIP_FRAMES = 8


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
                self._take(sorted(map(Path, dict.fromkeys(files)), key=lambda path: natural_order(path.name)))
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
            for time, picture in video.iter_frames(path, max_side=preview.VIDEO_SIDE):
                report(time / info.duration)
                yield time, picture

        times = [round(info.last * step / (_STRIP_FRAMES - 1), 3) for step in range(_STRIP_FRAMES)]
        frames = tuple(video.save_frames(path, times, self._folder))
        preview.write_video(pictures(), self.preview)
        return frames

    def clip(self, playhead: float) -> Scene:
        """What leads up to the playhead: the clip that `ask --at` would cut, or the images so far."""
        end = min(max(0.0, round(playhead, 3)), self.last)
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
