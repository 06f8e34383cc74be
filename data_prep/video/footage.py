"""Recordings, which are video files or folders of images, and the frames taken from them."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.media.images import check_image, fitted_size, image_size, read_image
from drive_leo.scenes import FRONT_CAMERA, Frame
from drive_leo.storage.files import replacing

STATIC_SHARE = 0.01
_CHANGED_LEVELS = 10


@dataclass(frozen=True)
class Footage:
    """`name` is its path within the source. `images` is empty for a video; `image_rate` is theirs, in Hz.

    `others` are the cameras that were joined to this one. The methods are about this one alone.
    """

    name: str
    path: Path
    images: tuple[Path, ...] = ()
    image_rate: float = 1.0
    camera: str = FRONT_CAMERA
    stream: int = 0
    others: tuple["Footage", ...] = ()

    @property
    def cameras(self) -> tuple["Footage", ...]:
        return (self, *self.others)

    @property
    def info(self) -> video.VideoInfo:
        return video.probe(self.path, self.stream)

    @property
    def last(self) -> float:
        return (len(self.images) - 1) / self.image_rate if self.images else self.info.last

    def pixels(self, max_side: int | None) -> int:
        info = None if self.images else self.info
        width, height = fitted_size(
            (info.width, info.height) if info else image_size(self.images[0]), max_side
        )
        return width * height

    def check_time(self, time: float) -> None:
        if not self.images:
            video.check_time(self.path, time, self.stream)
        elif time >= len(self.images) / self.image_rate:
            raise DriveLeoError(
                f"{self.path} ends at {self.last:g} s, before {time:g} s; give a time within it."
            )

    def _image_at(self, time: float) -> Path:
        return self.images[min(int((time + video.TIME_TOLERANCE) * self.image_rate), len(self.images) - 1)]

    def frame_path(self, time: float, folder: Path, max_side: int | None) -> Path:
        """Images are used where they lie, unless they must be scaled."""
        if not self.images:
            return video.frame_folder(self.path, folder, max_side, self.stream) / video.frame_name(time)
        image = self._image_at(time)
        if max_side is None:
            return image
        return folder / self.path.name / f"{video.frame_folder(image, folder, max_side).name}.jpg"

    def save(
        self, times: Sequence[float], folder: Path, max_side: int | None, decoder: video.Decoder
    ) -> Generator[Frame | DriveLeoError, None, None]:
        """A frame for each of the rising times, or the error where an image or a stretch of video is bad."""
        if not self.images:
            target = video.frame_folder(self.path, folder, max_side, self.stream)
            decoder = partial(video.frames_or_damage, stream=self.stream) if self.stream else decoder
            with closing(video.save_frames_or_damage(self.path, times, target, max_side, decoder)) as frames:
                for frame in frames:
                    yield replace(frame, camera=self.camera) if isinstance(frame, Frame) else frame
        for time in times if self.images else ():
            target = self.frame_path(time, folder, max_side)
            try:
                if max_side is None:
                    check_image(target)
                elif not target.exists():
                    image = read_image(self._image_at(time))
                    with replacing(target) as part:
                        image.resize(fitted_size(image.size, max_side)).save(part, quality=video.JPEG_QUALITY)
                yield Frame(str(target), time, self.camera)
            except DriveLeoError as error:
                yield error


def is_static(frames: Sequence[Frame]) -> bool:
    """Whether hardly any of the picture changes. Blurring hides noise and a burnt-in clock."""
    import cv2
    import numpy as np

    small = [read_image(frame.path).convert("L").resize((160, 96)) for frame in frames]
    first, *rest = (cv2.GaussianBlur(np.asarray(image), (5, 5), 0) for image in small)
    shares = [np.mean(cv2.absdiff(first, image) > _CHANGED_LEVELS) for image in rest]
    return bool(shares) and bool(max(shares) < STATIC_SHARE)
