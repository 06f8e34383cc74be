"""Recordings, which are video files or folders of images, and the frames taken from them."""

import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.files import replacing
from drive_leo.media import video
from drive_leo.media.images import check_image, fitted_size, image_size, read_image
from drive_leo.scenes import Frame
from drive_leo.tables import clean_text

from .paths import IMAGE_SUFFIXES, Root, files_under, folded, natural_order

STATIC_SHARE = 0.01
_CHANGED_LEVELS = 10


@dataclass(frozen=True)
class Footage:
    """`name` is its path within the source. `images` is empty for a video; `image_rate` is theirs, in Hz."""

    name: str
    path: Path
    images: tuple[Path, ...] = ()
    image_rate: float = 1.0

    @property
    def last(self) -> float:
        return (len(self.images) - 1) / self.image_rate if self.images else video.probe(self.path).last

    def pixels(self, max_side: int | None) -> int:
        info = None if self.images else video.probe(self.path)
        width, height = fitted_size(
            (info.width, info.height) if info else image_size(self.images[0]), max_side
        )
        return width * height

    def check_time(self, time: float) -> None:
        if not self.images:
            video.check_time(self.path, time)
        elif time >= len(self.images) / self.image_rate:
            raise DriveLeoError(
                f"{self.path} ends at {self.last:g} s, before {time:g} s; give a time within it."
            )

    def _image_at(self, time: float) -> Path:
        return self.images[min(int((time + video.TIME_TOLERANCE) * self.image_rate), len(self.images) - 1)]

    def frame_path(self, time: float, folder: Path, max_side: int | None) -> Path:
        """Images are used where they lie, unless they must be scaled."""
        if not self.images:
            return video.frame_folder(self.path, folder, max_side) / video.frame_name(time)
        image = self._image_at(time)
        if max_side is None:
            return image
        return folder / self.path.name / f"{video.frame_folder(image, folder, max_side).name}.jpg"

    def save(
        self, times: Sequence[float], folder: Path, max_side: int | None, decoder: video.Decoder
    ) -> Generator[Frame | DriveLeoError, None, None]:
        """A frame for each of the rising times, or the error where one image of a folder is bad."""
        if not self.images:
            yield from video.save_frames(self.path, times, folder, max_side=max_side, decoder=decoder)
        for time in times if self.images else ():
            target = self.frame_path(time, folder, max_side)
            try:
                if max_side is None:
                    check_image(target)
                elif not target.exists():
                    image = read_image(self._image_at(time))
                    with replacing(target) as partial:
                        image.resize(fitted_size(image.size, max_side)).save(
                            partial, quality=video.JPEG_QUALITY
                        )
                yield Frame(str(target), time)
            except DriveLeoError as error:
                yield error


def find_footage(source: Path, made: Path, image_rate: float) -> list[Footage]:
    """Every video under `source`, but not under `made`. Where there is none, each folder of images."""
    source = Path(os.path.abspath(source))
    if source.is_file():
        return [Footage(clean_text(source.name), source)]
    files = files_under(source, video.VIDEO_SUFFIXES + IMAGE_SUFFIXES, without=made)
    found = [Footage(_name(path, source), path) for path in files if video.is_video(path)]
    folders: dict[Path, list[Path]] = {}
    for path in [] if found else files:
        folders.setdefault(path.parent, []).append(path)
    found += [
        Footage(_name(folder, source), folder, tuple(paths), image_rate) for folder, paths in folders.items()
    ]
    if not found:
        raise DriveLeoError(
            f"{source} holds no videos ({' '.join(video.VIDEO_SUFFIXES)}) or images; check the path."
        )
    return sorted(found, key=lambda footage: natural_order(footage.name))


def _name(path: Path, source: Path) -> str:
    return clean_text(source.name if path == source else path.relative_to(source).as_posix())


class FootageNames:
    """Finds the recording that a table's cell means: by path, by file name, or by that without its suffix."""

    def __init__(self, footage: list[Footage], root: Root, bases: list[str]) -> None:
        self.root, self.bases = root, bases
        self.by_path = {os.path.realpath(one.path): one for one in footage}
        self.by_name: list[dict[str, list[Footage]]] = [{}, {}, {}]
        for one in footage:
            for known, name in zip(self.by_name, (one.name, one.path.name, one.path.stem), strict=True):
                known.setdefault(folded(name), []).append(one)

    def find(self, cell: str) -> Footage:
        for known in self.by_name:
            if matches := known.get(folded(cell).removeprefix("./")):
                if len(matches) > 1:
                    both = f"{matches[0].name} or {matches[1].name}"
                    raise DriveLeoError(f"{cell!r} could be {both}; give the whole name.")
                return matches[0]
        # A table that lies outside the root may still give paths from its own folder.
        inside = (os.path.realpath(os.path.join(base, cell)) for base in self.bases if "\0" not in cell)
        if match := next((self.by_path[path] for path in inside if path in self.by_path), None):
            return match
        path = self.root.require(self.bases[:1], cell)
        return self.by_path.setdefault(os.path.realpath(path), Footage(clean_text(cell), Path(path)))


def is_static(frames: Sequence[Frame]) -> bool:
    """Whether hardly any of the picture changes. Blurring hides noise and a burnt-in clock."""
    import cv2
    import numpy as np

    small = [read_image(frame.path).convert("L").resize((160, 96)) for frame in frames]
    first, *rest = (cv2.GaussianBlur(np.asarray(image), (5, 5), 0) for image in small)
    shares = [np.mean(cv2.absdiff(first, image) > _CHANGED_LEVELS) for image in rest]
    return bool(shares) and bool(max(shares) < STATIC_SHARE)
