"""A user's own spreadsheet as scenes: a picture or a clip, a question and an answer on each row."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError, did_you_mean
from drive_leo.media.video import CLIP_FRAMES, VIDEO_SUFFIXES
from drive_leo.progress import track
from drive_leo.scenes import Question, Scene, State, root_fault
from drive_leo.storage.digests import digest_of
from drive_leo.storage.files import StrPath
from drive_leo.tables import Cell, MissingColumn, TableRow, column_key

from .common.camera_names import UNMARKED, is_camera
from .common.clocks import parse_time
from .common.named_media import (
    PictureClock,
    by_time,
    cameras_of,
    find_media,
    is_one_video,
    is_picture,
    video_frames,
)
from .common.paths import IMAGE_SUFFIXES, Root, natural_order, plain_spaces
from .common.question_table import COLUMN_ALIASES, SPLITS, QuestionTable
from .common.questions import add_question
from .common.results import BadInput, Prepared, output_folder, write_splits
from .common.states import literal, parse_state, state_key, state_value
from .video import Cutting

_ENDINGS = ("", "s", " path", " paths", " file", " filename", " name")
_ALIASES: dict[str, Sequence[str]] = {
    "media": [noun + end for noun in ("image", "img", "picture", "photo", "file") for end in _ENDINGS]
    + ["path"],
    "video": [noun + end for noun in ("video", "clip", "recording") for end in _ENDINGS],
    "time": COLUMN_ALIASES["time"],
    "system": ("system prompt", "system message"),
    **dict.fromkeys(("drive", "split", "camera"), ()),
}
_COLUMNS = ("question", "answer", "id", "category", "reasoning", "options", "state", *_ALIASES)
_NUMBERED_PICTURE = re.compile(r"(?:image|img|picture|photo|frame)(?:path)?\d+")
_OF_THE_STATE = re.compile(r"state[.:_ ]+(.+)", re.IGNORECASE)
# Only a file's suffix can end a name in a list, since names hold commas and spaces too.
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES + VIDEO_SUFFIXES))
_LISTED_NAME = re.compile(rf"""[\s,;|'"]*(.+?(?:{_SUFFIX}))(?=['"]|\s*(?:[,;|\n]|$))""", re.IGNORECASE)


def _names(cell: Cell) -> list[str]:
    if not isinstance(cell, str):
        return list(cell)
    listed = cell[1:-1] if cell.startswith(("['", '["')) else cell
    names = _LISTED_NAME.findall(listed)
    return names if names and not _LISTED_NAME.sub("", listed).strip("\"' ,;|") else [cell] * bool(cell)


def _named(cell: Cell, camera: str | None) -> list[tuple[str, str | None]]:
    """A cell's files, each with its camera. It may be an object of cameras' files."""
    if not isinstance(views := literal(cell), dict):
        return [(name, camera) for name in _names(cell)]
    if not all(map(is_picture, views.values())):
        raise DriveLeoError(f"the object {cell[:60]} does not give each camera's picture; give plain text.")
    return [(name, view) for view, own in views.items() for name in _names(own)]


def _picture_columns(
    table: QuestionTable, cells: Mapping[str, Cell], given: Sequence[str]
) -> dict[str, str | None]:
    """The columns of pictures besides the usual one, each with its camera. Numbered ones are moments."""
    own = {table.column(name) for name in table.aliases}
    pictures = [c for c in table.unchosen() if c not in own and is_picture(_names(cells.get(c, "")))]
    numbered = [c for c in given or pictures if _NUMBERED_PICTURE.fullmatch(column_key(c))]
    if given:
        return {column: None if column in numbered or len(given) == 1 else column for column in given}
    usual = table.column("media") or table.column("video")
    same = {os.path.basename(name) for name in _names(cells.get(usual or "", ""))}
    pictures = [c for c in pictures if not same.issuperset(map(os.path.basename, _names(cells[c])))]
    if (others := [c for c in pictures if c not in numbered and not is_camera(c)]) and (
        usual or pictures != others
    ):
        raise DriveLeoError(
            f"The column {others[0]!r} also names pictures; give --media-column once for each column "
            "that the model is to see."
        )
    views: dict[str, str | None] = {column: column for column in pictures if is_camera(column)}
    return dict.fromkeys(sorted(set(numbered) & set(pictures), key=natural_order)) | views


def _state_columns(table: QuestionTable, cells: Mapping[str, Cell], given: Sequence[str]) -> list[str]:
    """A column `state` may as well hold Ohio, or a traffic light's colour."""
    whole = [
        c for c in table.unchosen() if column_key(c) == "state" and re.search("[=:]", str(cells.get(c, ":")))
    ]
    parts = [column for column in table.unchosen() if re.match(r"state\.\w", column, re.IGNORECASE)]
    return list({column_key(column): column for column in (*whole, *parts, *given)}.values())


def _state(row: TableRow, columns: Sequence[str]) -> State | None:
    state: State = {}
    for place, column in enumerate(columns):
        if not (cell := row.cells.get(f"state {place}")):
            continue
        name = state_key(part[1] if (part := _OF_THE_STATE.fullmatch(column)) else column)
        if isinstance(cell, tuple):
            state[name] = [literal(item) if item[:1] in "[{" else state_value(item) for item in cell]
        elif name == "state" or cell.startswith("{"):
            state |= parse_state(plain_spaces(cell))
        else:
            state[name] = literal(cell) if cell.startswith("[") else state_value(plain_spaces(cell))
    return state or None


@dataclass
class _Clip:
    """Its `scene` has no frames yet, so that no video is cut before the output is claimed."""

    where: str
    scene: Scene
    paths: list[str]
    cameras: list[str] | None
    time: float | None
    questions: dict[str, Question] = field(default_factory=dict)


class _Reader:
    """Rows that show the same files and time, with the same state and system prompt, are one scene."""

    def __init__(
        self, table: QuestionTable, root: Root, bases: list[str], media: Sequence[str], state: Sequence[str]
    ) -> None:
        self.table, self.root, self.bases = table, root, bases
        cells = table.first_cells()
        self.pictures = _picture_columns(table, cells, media)
        self.state = _state_columns(table, cells, state)
        table.chosen |= {f"media {place}": column for place, column in enumerate(self.pictures)}
        table.chosen |= {f"state {place}": column for place, column in enumerate(self.state)}
        if media:
            del table.aliases["media"], table.aliases["video"]
        self.splits: dict[str, dict[object, _Clip]] = {}
        self.ids: dict[str, int] = {}
        self.clock = PictureClock()

    def _files(self, row: TableRow) -> tuple[list[str], list[str] | None]:
        columns = {"media": None, "video": None} | {
            f"media {n}": c for n, c in enumerate(self.pictures.values())
        }
        named = [
            pair
            for name, camera in columns.items()
            for pair in _named(row.cells.get(name, ""), camera or row["camera"] or None)
        ]
        if not named:
            raise DriveLeoError("no picture or video is named; fill the cell in on every row.")
        found = [(path, camera) for name, camera in named for path in find_media(self.root, self.bases, name)]
        cameras = [camera or UNMARKED for _, camera in found] if any(camera for _, camera in found) else None
        return [path for path, _ in found], cameras

    def add(self, row: TableRow) -> None:
        question, (paths, cameras) = self.table.question(row), self._files(row)
        time = parse_time(row["time"]) if is_one_video(paths) and row["time"] else None
        split = SPLITS.get(row["split"].lower()) if "split" in row.cells else "scenes"
        if split is None:
            raise DriveLeoError(f"the split is {row['split']!r}; give train, val or test.")
        system, drive = (plain_spaces(row[name]) or None for name in ("system", "drive"))
        scene = Scene("", (), drive=drive, state=_state(row, self.state), system=system)
        if fault := root_fault(scene):
            raise DriveLeoError(f"it {fault}")
        key = time, *paths, *(cameras or ()), system, scene.state and digest_of(scene.state)
        clip = self.splits.setdefault(split, {}).setdefault(
            key, _Clip(row.where, scene, paths, cameras, time)
        )
        add_question(clip.questions, question)

    def _scene(self, clip: _Clip, folder: Path, count: int) -> Scene:
        name = Path(os.path.relpath(clip.paths[-1], self.root.folder)).as_posix()
        scene = replace(clip.scene, id=name, questions=tuple(clip.questions.values()))
        if is_one_video(clip.paths):
            frames, recording = video_frames(clip.paths[0], folder, clip.time, count)
            frames = (
                tuple(replace(frame, camera=clip.cameras[0]) for frame in frames) if clip.cameras else frames
            )
            at = "" if clip.time is None else f"@{clip.time:.10g}s"
            scene = replace(
                scene, id=name + at, frames=frames, drive=scene.drive or name, recording=recording
            )
        else:
            made, _ = self.clock.frames(clip.paths, clip.cameras or cameras_of(clip.paths))
            scene = replace(scene, frames=by_time(made))
        self.ids[scene.id] = number = self.ids.get(scene.id, 0) + 1
        return scene if number == 1 else replace(scene, id=f"{scene.id}#{number}")

    def scenes(self, split: str, folder: Path, count: int, bad: BadInput) -> Iterator[Scene]:
        for clip in track(self.splits[split].values(), f"Making {split}.jsonl", "scene"):
            with bad.guard(clip.where):
                yield self._scene(clip, folder, count)


def _listed(given: str | Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given


@typed_call
def prepare_table(
    source: StrPath,
    out: StrPath,
    *,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    frames: int = CLIP_FRAMES,
    root: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write `scenes.jsonl`, or a file for each split if the table has that column.

    `columns` gives the table's own names for `question`, `answer`, `reasoning`, `time`, `id`, `category`,
    `drive`, `split` or `system`, and one or several for `media` and `state`. Files are looked for beside the
    table and in `root`.
    """
    folder, bad, given = os.path.realpath(Path(source).parent), BadInput(skip_bad), dict(columns or {})
    made, count = output_folder(out) / "frames", Cutting(frames).frames
    media, state = (_listed(given.pop(name, ())) for name in ("media", "state"))
    for name, column in given.items():
        if name not in _COLUMNS:
            raise DriveLeoError(
                f"columns has the key {name!r}, which is not read{did_you_mean(name, _COLUMNS)}"
            )
        if not isinstance(column, str):
            raise DriveLeoError(f"columns has several for {name}; give one name.")
    fence = Root(root or (folder if os.path.isdir(folder) else os.curdir))
    inner = [path for name in ("images", "videos") if os.path.isdir(path := os.path.join(folder, name))]
    table = QuestionTable(
        source, _ALIASES, {name: str(column) for name, column in given.items()}, [*media, *state]
    )
    reader = _Reader(table, fence, list(dict.fromkeys([folder, fence.folder, *inner])), media, state)
    has_media = reader.pictures or table.column("media") or table.column("video")
    try:
        for row in track(table.rows(bad), "Reading the table", "row"):
            if not has_media:
                raise DriveLeoError(
                    f"{source} has no column of pictures or videos; name it with --media-column."
                )
            with bad.guard(row.where):
                reader.add(row)
    except MissingColumn as error:
        raise DriveLeoError(f"{error.problem}; name yours with --{error.column.split()[0]}-column.") from None
    splits = {split: reader.scenes(split, made, count, bad) for split in reader.splits}
    return write_splits("prepare table", out, splits, [source], bad, overwrite)
