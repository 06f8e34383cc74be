"""Synthetic driving clips in LingoQA's layout, so that trying drive-leo needs no licence."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from drive_leo.arguments import typed_call
from drive_leo.media.jpeg import is_saved, save_jpeg
from drive_leo.progress import track
from drive_leo.scenes import Question, Scene, frames_from_images
from drive_leo.storage.files import StrPath, file_digest
from drive_leo.storage.outputs import claim

from ..common.results import Prepared, output_folder, stage_splits
from .drives import CLIP_SECONDS, DRIVES, Drive, exchanges
from .planning import planning_scene
from .street import render_drive

# Each picture's JPEG comment. Raise the number when they change, so that old ones are not reused.
_EDITION = b"drive-leo sample 2"
_TABLES = {"train": "action/train.parquet", "val": "evaluation/val.parquet"}
# The scene files of the release that kept no record of what it wrote.
_UNRECORDED = {"train": "60db561eca290014", "val": "85202e1c8e056afd"}


def _split(drive: Drive) -> str:
    return "val" if drive.topics else "train"


def _scene(drive: Drive, folder: Path) -> Scene:
    images = (folder / _TABLES[_split(drive)]).parent / "images" / _split(drive) / drive.name
    asked = {topic: exchange for topic, *exchange in exchanges(drive)}
    questions = [
        Question(f"{drive.name}-{topic}", asked[topic][0], tuple(asked[topic][1 : 3 if drive.topics else 2]))
        for topic in drive.topics or asked
    ]
    frames = frames_from_images(images / f"{second}.jpg" for second in range(CLIP_SECONDS + 1))
    return Scene(drive.name, frames, tuple(questions))


def _rows(scenes: Sequence[Scene], table: Path) -> list[dict[str, object]]:
    return [
        {
            "question_id": question.id,
            "segment_id": scene.id,
            "images": [Path(frame.path).relative_to(table.parent).as_posix() for frame in scene.frames],
            "question": question.question,
            "answer": answer,
        }
        for scene in scenes
        for question in scene.questions
        for answer in question.answers
    ]


def _is_unrecorded(folder: Path, split: str, scenes: Sequence[Scene]) -> bool:
    table = folder / _TABLES[split]
    try:
        same = file_digest(folder / f"{split}.jsonl").startswith(_UNRECORDED[split])
        return same and bool(pq.read_table(table).to_pylist() == _rows(scenes, table))
    except (OSError, ValueError):
        return False


def _draw(drive: Drive, scene: Scene) -> None:
    paths = [Path(frame.path) for frame in scene.frames]
    if not all(is_saved(path) and _EDITION in path.read_bytes()[:200] for path in paths):
        for path, image in zip(paths, render_drive(drive), strict=True):
            save_jpeg(image, path, subsampling=0, comment=_EDITION)


@typed_call
def prepare_sample(out: StrPath, *, overwrite: bool = False) -> Prepared:
    """Draw the sample into `out`. The result's `["train"]`, `["val"]` and `["planning"]` are scene files."""
    folder = output_folder(out)
    clips = {drive: _scene(drive, folder) for drive in DRIVES}
    splits = {split: [clips[drive] for drive in DRIVES if _split(drive) == split] for split in _TABLES}
    unrecorded = all(_is_unrecorded(folder, *entry) for entry in splits.items())
    overwrite = overwrite or (unrecorded and not (folder / "planning.jsonl").exists())
    splits["planning"] = [planning_scene(clip, drive) for drive, clip in clips.items() if drive.topics]
    names = [*(f"{split}.jsonl" for split in splits), *_TABLES.values()]
    with claim(out, "prepare sample", names=names, overwrite=overwrite) as outputs:
        for drive, scene in track(clips.items(), "Drawing the sample", "clip"):
            _draw(drive, scene)
        for split, table in _TABLES.items():
            pq.write_table(pa.Table.from_pylist(_rows(splits[split], folder / table)), outputs.path(table))
        return Prepared(stage_splits(outputs, splits))
