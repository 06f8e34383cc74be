"""Finding the recordings in a folder, and the one that a table's cell means."""

import os
from collections.abc import Sequence
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.progress import counted, notify
from drive_leo.tables import clean_text

from ..common.image_times import TIME_LISTS
from ..common.paths import IMAGE_SUFFIXES, Root, folded, in_time_order, list_files, natural_order, some_of
from .cameras import with_cameras
from .footage import Footage
from .image_names import series_in, stamps_of

_SEARCH_RECORD = "search.json"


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
    source: Path,
    made: Path,
    image_rate: float | None,
    *,
    cameras: str | None = None,
    with_images: bool = False,
    tables: Sequence[Path] = (),
) -> list[Footage]:
    """Every video under `source`, but not under `made`. Where there is none, each folder of images.

    `with_images` takes both. All that is passed over is named, but for `tables`, which the caller reads.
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
    read = {Path(os.path.abspath(path)) for path in tables}
    others = [path for path in others if path.name not in TIME_LISTS and read.isdisjoint((path, path.parent))]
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
            stamps, start = stamps_of(own, image_rate) or ((), None)
            found.append(Footage(name, folder, tuple(own), image_rate or 1.0, stamps=stamps, start=start))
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
        return self.by_path.setdefault(
            os.path.realpath(path), with_cameras([Footage(clean_text(cell), Path(path))], "", None)[0]
        )
