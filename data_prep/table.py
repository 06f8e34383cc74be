"""A user's own spreadsheet as scenes: a picture or a clip, a question and an answer on each row."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.media.video import CLIP_FRAMES, VIDEO_SUFFIXES
from drive_leo.progress import track
from drive_leo.scenes import Question, Scene
from drive_leo.storage.files import StrPath
from drive_leo.tables import MissingColumn, TableRow, iter_table

from .common.clocks import parse_time
from .common.named_media import find_media, is_one_video, picture_frames, video_frames
from .common.paths import IMAGE_SUFFIXES, Root
from .common.question_table import COLUMN_ALIASES, row_question
from .common.questions import add_question
from .common.results import BadInput, Prepared, output_folder, write_splits
from .video import Cutting

_OPTIONAL = ("media", "video", "answer", "time", "id", "category", "drive", "split")
_ENDINGS = ("", "s", " path", " paths", " file", " filename", " name")
_ALIASES = {name: aliases for name, aliases in COLUMN_ALIASES.items() if name != "file"} | {
    "media": [noun + end for noun in ("image", "img", "picture", "photo", "file") for end in _ENDINGS]
    + ["path"],
    "video": [noun + end for noun in ("video", "clip", "recording") for end in _ENDINGS],
}
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SPLITS |= {"dev": "val", "test": "test"}
# Only a file's suffix can end a name in a list, since names hold commas and spaces too.
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES + VIDEO_SUFFIXES))
_LISTED_NAME = re.compile(rf"""[\s,;|'"]*(.+?(?:{_SUFFIX}))(?=['"]|\s*(?:[,;|\n]|$))""", re.IGNORECASE)


def _media_names(row: TableRow) -> list[str]:
    cells = row.texts("media") + row.texts("video")
    if not cells:
        raise DriveLeoError("no picture or video is named; fill the cell in on every row.")
    listed = cells[0][1:-1] if cells[0].startswith(("['", '["')) else cells[0]
    names = _LISTED_NAME.findall(listed)
    whole = len(cells) == 1 and not _LISTED_NAME.sub("", listed).strip("\"' ,;|")
    return names if whole and names else list(cells)


@dataclass
class _Reader:
    """Rows that name the same files and time are one scene."""

    root: Root
    bases: list[str]
    out: Path
    frames: int
    scenes: dict[object, tuple[str, Scene, dict[str, Question]]] = field(default_factory=dict)
    wordings: dict[str, int] = field(default_factory=dict)
    ids: dict[str, int] = field(default_factory=dict)

    def _scene(self, paths: list[str], time: float | None, drive: str | None) -> Scene:
        name = Path(os.path.relpath(paths[-1], self.root.folder)).as_posix()
        if is_one_video(paths):
            frames, recording = video_frames(paths[0], self.out / "frames", time, self.frames)
            at = "" if time is None else f"@{time:.10g}s"
            scene = Scene(name + at, frames, (), drive or name, recording)
        else:
            scene = Scene(name, picture_frames(paths), (), drive)
        self.ids[scene.id] = count = self.ids.get(scene.id, 0) + 1
        return scene if count == 1 else replace(scene, id=f"{scene.id}#{count}")

    def add(self, row: TableRow) -> None:
        question = row_question(row, self.wordings)
        paths = [path for name in _media_names(row) for path in find_media(self.root, self.bases, name)]
        time = parse_time(row["time"]) if row["time"] and is_one_video(paths) else None
        split = _SPLITS.get(row["split"].lower()) if "split" in row.cells else "scenes"
        if split is None:
            raise DriveLeoError(f"the split is {row['split']!r}; give train, val or test.")
        if (key := (split, time, *paths)) not in self.scenes:
            self.scenes[key] = split, self._scene(paths, time, row["drive"] or None), {}
        add_question(self.scenes[key][2], question)


@typed_call
def prepare_table(
    source: StrPath,
    out: StrPath,
    *,
    columns: Mapping[str, str] | None = None,
    frames: int = CLIP_FRAMES,
    root: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write `scenes.jsonl`, or a file for each split if the table has that column.

    `columns` gives the table's own names for `media`, `question`, `answer`, `time`, `id`, `category`,
    `drive` or `split`. Files are looked for beside the table and in `root`.
    """
    folder, bad = os.path.realpath(Path(source).parent), BadInput(skip_bad)
    fence = Root(root or (folder if os.path.isdir(folder) else os.curdir))
    inner = [path for name in ("images", "videos") if os.path.isdir(path := os.path.join(folder, name))]
    bases = list(dict.fromkeys([folder, fence.folder, *inner]))
    reader = _Reader(fence, bases, output_folder(out), Cutting(frames).frames)
    chosen = dict(columns or {})
    optional = [name for name in _OPTIONAL if name != "video" or "media" not in chosen]
    aliases = {name: _ALIASES[name] for name in ("question", *optional) if name in _ALIASES}
    rows = iter_table(
        source,
        ["question"],
        optional,
        aliases=aliases,
        chosen=chosen,
        on_bad=bad,
        say_unused=True,
        typed=True,
    )
    try:
        for row in track(rows, "Reading the table", "row"):
            if not row.cells.keys() & {"media", "video"}:
                raise DriveLeoError(
                    f"{source} has no column of pictures or videos; name it with --media-column."
                )
            with bad.guard(row.where):
                reader.add(row)
    except MissingColumn as error:
        raise DriveLeoError(f"{error.problem}; name yours with --{error.column}-column.") from None
    splits: dict[str, list[Scene]] = {}
    for split, scene, questions in reader.scenes.values():
        splits.setdefault(split, []).append(replace(scene, questions=tuple(questions.values())))
    return write_splits("prepare table", out, splits, [source], bad, overwrite)
