"""Recordings, which are video files or folders of images, and the frames taken from them."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.media.images import check_image, fitted_size, image_size, read_image
from drive_leo.progress import counted, notify
from drive_leo.scenes import FRONT_CAMERA, Frame
from drive_leo.storage.files import replacing
from drive_leo.tables import clean_text

from ..common.paths import IMAGE_SUFFIXES, Root, folded, in_time_order, list_files, natural_order, some_of
from .cameras import with_cameras
from .image_names import check_spacing, series_in

STATIC_SHARE = 0.01
_CHANGED_LEVELS = 10
_SEARCH_RECORD = "search.json"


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


def _say_passed(source: Path, noun: str, why: str, paths: Sequence[Path]) -> None:
    if paths:
        names = sorted((_name(path, source) for path in paths), key=natural_order)
        notify(f"Passed over {counted(len(paths), noun)} {why}: {some_of(names)}.")


def _image_folders(source: Path, images: list[Path], videos: list[Path]) -> dict[Path, list[Path]]:
    """Each folder's images in time order, without videos' thumbnails and second copies of a picture."""
    named = {path.with_suffix(""): path for path in videos}
    folders: dict[Path, list[Path]] = {}
    twins = []
    for path in images:
        if named.setdefault(path.with_suffix(""), path) is path:
            folders.setdefault(path.parent, []).append(path)
        else:
            twins.append(path)
    _say_passed(source, "image", "with the name of a video or another image", twins)
    return {folder: in_time_order(paths) for folder, paths in folders.items()}


def find_footage(
    source: Path, made: Path, image_rate: float, *, cameras: str | None = None, with_images: bool = False
) -> list[Footage]:
    """Every video under `source`, but not under `made`. Where there is none, each folder of images.

    `with_images` takes both. All that is passed over is named.
    """
    source = Path(os.path.abspath(source))
    if source.is_file():
        return with_cameras([Footage(clean_text(source.name), source)], source.parent.name, cameras)
    listing = list_files(source, (made, made / "frames"), marker=_SEARCH_RECORD)
    for why, passed in listing.passed.items():
        _say_passed(source, "folder", why, passed)
    videos, images, others = list[Path](), list[Path](), list[Path]()
    for path in listing.files:
        is_image = path.suffix.lower() in IMAGE_SUFFIXES
        (images if is_image else videos if video.is_video(path) else others).append(path)
    kinds = some_of(sorted({path.suffix.lower() or "no suffix" for path in others}), 10)
    _say_passed(source, "file", f"of a kind that is not read ({kinds})", others)
    folders = _image_folders(source, images, videos)
    if videos and not with_images:
        _say_passed(source, "folder", "of images beside the videos (--with-images takes them)", list(folders))
        folders = {}
    found = [Footage(_name(path, source), path) for path in videos]
    for folder, paths in folders.items():
        for series, own in series_in(folder, paths).items():
            name = "/".join(filter(None, (_name(folder, source), series)))
            found.append(Footage(name, folder, tuple(own), image_rate))
            check_spacing(own, image_rate)
    if not found:
        raise DriveLeoError(
            f"{source} holds no videos ({' '.join(video.VIDEO_SUFFIXES)}) or images; check the path."
        )
    return sorted(with_cameras(found, source.name, cameras), key=lambda footage: natural_order(footage.name))


def _name(path: Path, source: Path) -> str:
    return clean_text(source.name if path == source else path.relative_to(source).as_posix())


class FootageNames:
    """Finds the recording that a table's cell means: by path, by file name, or by that without its suffix."""

    def __init__(self, footage: list[Footage], root: Root, bases: list[str]) -> None:
        self.root, self.bases = root, bases
        self.by_path = {os.path.realpath(each.path): one for one in footage for each in one.cameras}
        self.by_name: list[dict[str, list[Footage]]] = [{}, {}, {}]
        for one in footage:
            spellings = [(each.name, each.path.name, each.path.stem) for each in one.cameras]
            for known, names in zip(self.by_name, zip(*spellings, strict=True), strict=True):
                for name in set(map(folded, names)):
                    known.setdefault(name, []).append(one)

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
