"""LingoQA's tables, with their images, zips or video segments, as scenes."""

import marshal
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.media.video import VIDEO_SUFFIXES, is_video, save_clip
from drive_leo.progress import track
from drive_leo.scenes import Question, Recording, Scene, frames_from_images
from drive_leo.storage.files import StrPath
from drive_leo.tables import TableRow, iter_table

from .common.archives import unzip_apart
from .common.details import DETAILS_KEY, Details, parse_details, with_details
from .common.paths import (
    IMAGE_SUFFIXES,
    Root,
    existing,
    folded,
    in_time_order,
    is_clutter,
    list_files,
    natural_order,
)
from .common.questions import add_question, given_answers
from .common.results import BadInput, Prepared, output_folder, write_splits

_REQUIRED = ("question_id", "segment_id", "question")
_OPTIONAL = ("images", "answer", "category", "parent", "source", DETAILS_KEY)
_ALIASES = {"images": ("video",), "answer": ("answers",)}
_SPLITS = ("train", "val", "test")
_TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".xlsx")
_MEDIA_FOLDERS = ("images", "videos", "frames")


def find_tables(folder: Path, depth: int = 2) -> list[Path]:
    """The train, val and test tables in a folder and those just below it."""
    entries = sorted((path for path in folder.iterdir() if not is_clutter(path.name)), key=natural_order)
    tables: dict[str, Path] = {}
    for suffix in _TABLE_SUFFIXES:  # A CSV beside the Parquet file is a copy of it.
        for path in entries:
            if path.suffix.lower() == suffix and path.stem.lower() in _SPLITS:
                tables.setdefault(path.stem.lower(), path)
    below = [path for path in entries if depth and path.name.lower() not in _MEDIA_FOLDERS and path.is_dir()]
    return [*tables.values(), *(table for path in below for table in find_tables(path, depth - 1))]


class _Media:
    """The images and videos beside one table. Its zip is unpacked, under `out`, only if one is missing."""

    def __init__(self, table: Path, root: Root, out: Path) -> None:
        self.folder, self.root, self.out = os.path.realpath(table.parent), root, out
        self.table, self.places = table, self._places(root, self.folder)
        self.zips = [
            path
            for path in sorted(table.parent.iterdir())
            if path.suffix.lower() == ".zip" and path.name.lower().startswith(_MEDIA_FOLDERS)
        ]

    @staticmethod
    def _places(root: Root, folder: str) -> list[tuple[Root, str, str]]:
        """Where to look, with what to drop from a name: unpacking doubles `images/`, or leaves it out."""
        places = [(root, folder, "")]
        for _ in range(2):
            names = [name for name in os.listdir(folder) if name.lower() in _MEDIA_FOLDERS]
            places += [(root, os.path.join(folder, name), drop) for name in names for drop in ("", "images/")]
            if not names or not os.path.isdir(folder := os.path.join(folder, min(names))):
                break
        return [*places, (root, places[0][1], "images/")]

    def unpack(self) -> bool:
        """Whether that gave anywhere new to look."""
        if not self.zips:
            return False
        folder = unzip_apart(self.zips, self.out / "frames", os.path.basename(self.folder).lower())
        self.places = self._places(Root(folder), str(folder)) + self.places
        self.zips = []
        self.__dict__.pop("by_segment", None)
        return True

    def _find(self, name: str) -> str | None:
        for find in (Root.find, Root.find_respelled):
            for index, (root, folder, drop) in enumerate(self.places):
                if path := find(root, folder, name.removeprefix(drop)):
                    if index:  # The next frame will be in the same place.
                        self.places.insert(0, self.places.pop(index))
                    return path
        return None

    @cached_property
    def by_segment(self) -> dict[str, list[tuple[Root, Path]]]:
        """Each video by its name, and each folder's images by the folder's name."""
        found: dict[str, dict[str, list[tuple[Root, Path]]]] = {}
        for root in {place[0] for place in self.places}:
            top = self.folder if root is self.root else root.folder
            files = list_files(top, [self.out / "frames"]).files
            for path in (
                path for path in files if path.name.lower().endswith(VIDEO_SUFFIXES + IMAGE_SUFFIXES)
            ):
                holder = path if is_video(path) else path.parent
                segment = folded(holder.stem if is_video(path) else holder.name)
                found.setdefault(segment, {}).setdefault(str(holder), []).append((root, path))
        return {segment: max(holders.values(), key=len) for segment, holders in found.items()}

    def files(self, segment: str, names: tuple[str, ...]) -> list[str] | str:
        """A segment's files, or else the name of what is missing."""
        paths = [self._find(name) for name in names]
        if names and all(paths):
            return [path for path in paths if path]
        found = [] if any(paths) else self.by_segment.get(folded(segment), [])
        if found and (not names or is_video(found[0][1])):
            ordered = in_time_order(path for _, path in found)
            return [found[0][0].require([str(path.parent)], path.name) for path in ordered]
        return names[paths.index(None)] if names else f"a folder or video named {segment}"


@dataclass(slots=True)
class _Clip:
    """What a segment's first row says, and the questions of all its rows.

    Those wait packed, one piece of memory each. A clip's rows may lie anywhere in the tables, and visiting
    millions of small objects out of order makes every row slower as the tables grow.
    """

    media: _Media
    where: str
    images: tuple[str, ...]
    images_hash: int
    details: Details | None
    packed: list[bytes] = field(default_factory=list)


def _image_names(row: TableRow) -> tuple[str, ...]:
    names = row.texts("images")
    if len(names) == 1 and names[0].startswith("["):
        # pandas saves a list to CSV as ['a' 'b'] or ['a', 'b'], and JSON writes ["a", "b"].
        return tuple(names[0].split("'" if names[0][1:].lstrip().startswith("'") else '"')[1::2])
    return names


def _add_row(clips: dict[str, _Clip], row: TableRow, media: _Media, table: int) -> None:
    segment, name, text, images = row["segment_id"], row["question_id"], row["question"], _image_names(row)
    if not segment or (text and not name):
        raise DriveLeoError(f"{'question_id' if segment else 'segment_id'} is empty; fill it in.")
    clip = clips.get(segment)
    if clip is None:
        details = parse_details(row[DETAILS_KEY]) if row[DETAILS_KEY] else None
        clip = clips[segment] = _Clip(media, row.where, images, hash(images), details)
    elif clip.images_hash != hash(images):
        raise DriveLeoError(f"segment {segment!r} has other images than in {clip.where}; make them agree.")
    if name or text:
        optional = row["category"] or None, row["parent"] or None, row["source"] or None
        answers = given_answers(row.texts("answer"))
        clip.packed.append(marshal.dumps((table, row.line, row.unit, name, text, answers, *optional)))


def _questions(clip: _Clip, media: list[_Media], bad: BadInput) -> tuple[Question, ...]:
    questions: dict[str, Question] = {}
    for table, line, unit, name, text, *rest in map(marshal.loads, clip.packed):
        if media[table] is not clip.media and name in questions and questions[name].question != text:
            name = f"{os.path.basename(media[table].folder)}-{name}"  # Each table numbers its own questions.
        try:
            add_question(questions, Question(name, text, *rest))
        except DriveLeoError as error:
            bad(error, TableRow(str(media[table].table), line, {}, unit).where)
    clip.packed.clear()
    return tuple(questions.values())


def _scene(
    segment: str, clip: _Clip, questions: tuple[Question, ...], files: list[str] | str, out: Path
) -> Scene:
    if isinstance(files, str):
        raise DriveLeoError(
            f"{files} is not in {clip.media.folder} or an images.zip there; download or unpack it again."
        )
    scene = Scene(segment, frames_from_images(files), questions)
    if len(files) == 1 and is_video(files[0]):
        frames = save_clip(files[0], None, out / "frames", lasting=True)
        return replace(scene, frames=frames, recording=Recording(files[0], frames[0].time, frames[-1].time))
    return with_details(scene, clip.details, clip.media.root, clip.media.folder) if clip.details else scene


def _read_split(tables: list[Path], root: Root, out: Path, bad: BadInput) -> Iterator[Scene]:
    clips: dict[str, _Clip] = {}
    media = [_Media(table, root, out) for table in tables]
    for number, table in enumerate(tables):
        rows = iter_table(table, _REQUIRED, _OPTIONAL, aliases=_ALIASES, on_bad=bad)
        for row in track(rows, f"Reading {table.parent.name}/{table.name}", "row"):
            try:
                _add_row(clips, row, media[number], number)
            except DriveLeoError as error:
                bad(error, row.where)
    for segment, clip in track(clips.items(), "Finding frames", "clip"):
        questions = _questions(clip, media, bad)
        files: list[str] | str | None = None
        blind = not clip.images and clip.details is not None and clip.details.times == []
        with bad.guard(clip.where):
            files = [] if blind else clip.media.files(segment, clip.images)
        # Outside the guard: a zip that is refused is not one bad row.
        unpacked = isinstance(files, str) and clip.media.unpack()
        if files is not None:
            with bad.guard(clip.where):
                files = clip.media.files(segment, clip.images) if unpacked else files
                yield _scene(segment, clip, questions, files, out)


@typed_call
def prepare_lingoqa(
    source: StrPath,
    out: StrPath,
    *,
    root: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write `train.jsonl` and `val.jsonl`, or those that `source` has: a folder, its zip, or one table."""
    given = source = existing(source)
    folder = output_folder(out)
    if source.suffix.lower() == ".zip" and source.is_file():
        source = unzip_apart([source], folder / "frames", source.stem)
    tables = find_tables(source) if source.is_dir() else [source]
    if not tables:
        raise DriveLeoError(
            f"{source} holds no train.parquet or val.parquet; give the folder with action/, scenery/ or "
            "evaluation/ in it."
        )
    fence, bad = Root(root or (source if source.is_dir() else source.parent)), BadInput(skip_bad)
    by_split: dict[str, list[Path]] = {}
    for table in tables:
        by_split.setdefault(table.stem.lower() if table.stem.lower() in _SPLITS else "scenes", []).append(
            table
        )
    splits = {name: _read_split(by_split[name], fence, folder, bad) for name in sorted(by_split)}
    return write_splits("prepare lingoqa", out, splits, [given], bad, overwrite)
