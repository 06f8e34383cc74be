"""Writing scenes in other trainers' formats, with copies of their frames."""

import filecmp
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.media.images import check_image, image_size, read_image
from drive_leo.media.jpeg import save_jpeg
from drive_leo.media.video import frame_folder, probe
from drive_leo.progress import notify, track
from drive_leo.scenes import Question, Scene, read_scenes
from drive_leo.storage.files import StrPath, read_json, replacing, write_json

from .common.archives import require_space
from .common.details import DETAILS_KEY, Details, TurnDetails, details_of
from .common.paths import IMAGE_SUFFIXES
from .common.results import BadInput, list_skipped, output_folder
from .llava.prepare import without_placeholders

FORMATS = ("internvl", "llava", "lingoqa")


def _folder_name(scene_id: str) -> str:
    """An id may hold anything, and some disks ignore letter case."""
    plain = re.sub(r"[^a-z0-9_-]", "_", scene_id.lower())[:80]
    return plain if plain == scene_id else f"{plain}-{hashlib.sha256(scene_id.encode()).hexdigest()[:10]}"


def _copy(source: str, target: Path) -> str:
    if not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
        with replacing(target) as partial:
            shutil.copyfile(source, partial)
    return str(target)


def _copy_image(source: str, stem: Path) -> str:
    suffix = Path(source).suffix.lower()
    if suffix not in (".heic", ".heif"):
        return _copy(source, stem.with_suffix(suffix * (suffix in IMAGE_SUFFIXES)))
    # Other trainers don't read HEIC.
    save_jpeg(read_image(source), target := stem.with_suffix(".jpg"))
    return str(target)


def _copied(scene: Scene, folder: Path, split: str, recordings: dict[str, str] | None) -> Scene:
    """The scene with its media under `folder`. Only what decodes as an image or a video is copied."""
    frames = []
    for frame in scene.frames:
        check_image(frame.path)
    for index, frame in enumerate(scene.frames):
        target = folder / "images" / split / _folder_name(scene.id) / str(index)
        frames.append(replace(frame, path=_copy_image(frame.path, target)))
    recording = None
    if scene.recording and recordings is not None:
        source = scene.recording.path
        if source not in recordings:
            probe(source)
            recordings[source] = _copy(source, frame_folder(source, folder / "videos") / Path(source).name)
        recording = replace(scene.recording, path=recordings[source])
    return replace(scene, frames=tuple(frames), recording=recording)


def _image_names(scene: Scene, folder: Path) -> list[str]:
    return [Path(frame.path).relative_to(folder).as_posix() for frame in scene.frames]


def _write_lingoqa(scenes: Sequence[Scene], target: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = (
        "question_id",
        "segment_id",
        "images",
        "question",
        "answer",
        "category",
        "parent",
        "source",
        DETAILS_KEY,
    )
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for scene in scenes:
        images, details = _image_names(scene, target.parent), details_of(scene, str(target.parent))
        turns = (TurnDetails.of(q, place, names) for place, q in enumerate(scene.questions))
        details.turns = [turn for turn in turns if turn.model_extra] or None
        plain = details == Details(version=details.version)
        stored = None if plain else details.model_dump_json(exclude_defaults=True)
        for q in scene.questions or [Question("", "")]:
            for answer in q.answers or [""]:
                row = (q.id, scene.id, images, q.question, answer, q.category, q.parent, q.source, stored)
                for column, value in zip(columns.values(), row, strict=True):
                    column.append(value)
    used = {name: values for name, values in columns.items() if any(value is not None for value in values)}
    with replacing(target) as partial:
        pq.write_table(pa.table(used), partial)


def _conversations(scene: Scene) -> Iterator[list[tuple[int, Question]]]:
    """The path from a first question to each last one. Questions that are independent stay apart."""
    placed = {question.id: (place, question) for place, question in enumerate(scene.questions)}
    parents = {question.parent for question in scene.questions}
    for name in [name for name in placed if name not in parents]:
        path = [placed[name]]
        while (parent := path[-1][1].parent) is not None:
            path.append(placed[parent])
        yield path[::-1]
    if not placed:
        yield []


def _samples(scene: Scene, folder: Path, internvl: bool) -> Iterator[dict[str, Any]]:
    images = _image_names(scene, folder)
    media: dict[str, Any] = {"image": images[0] if len(images) == 1 else images} if images else {}
    if internvl and images:
        widths, heights = zip(*(image_size(frame.path) for frame in scene.frames), strict=True)
        single = {"width": widths[0], "height": heights[0]}
        media |= single if len(images) == 1 else {"width_list": widths, "height_list": heights}
    labels = [
        f"Frame{number}: " if internvl and len(images) > 1 else "" for number in range(1, len(images) + 1)
    ]
    details = details_of(scene, str(folder))
    for path in _conversations(scene):
        details.scene, details.turns, messages = scene.id, [], list[dict[str, str]]()
        for place, q in path:
            # Other trainers would take a typed <image> for a place to put a picture.
            text = re.sub(r"<(image|video)>", r"< \1 >", q.question)
            lead = "" if messages else "".join(f"{label}<image>\n" for label in labels)
            messages += [
                {"from": "human", "value": lead + text},
                {"from": "gpt", "value": (*q.answers, "")[0]},
            ]
            turn = TurnDetails.of(q, place, ())
            turn.question = None if without_placeholders(text) == q.question else q.question
            turn.more_answers = list(q.answers[1:])
            details.turns.append(turn)
        last = path[-1][1].id if path else scene.id
        name = last if last.startswith(scene.id) else f"{scene.id}_{last}"
        yield {
            "id": name,
            **media,
            "conversations": messages,
            DETAILS_KEY: details.model_dump(exclude_defaults=True),
        }


def _write_conversations(scenes: Sequence[Scene], target: Path, internvl: bool) -> None:
    count = 0
    with replacing(target) as partial, partial.open("w", encoding="utf-8") as file:
        for scene in track(scenes, f"Writing {target.name}", "scene"):
            for sample in _samples(scene, target.parent, internvl):
                file.write(
                    f"{json.dumps(sample)}\n"
                    if internvl
                    else f"{',' if count else '['}\n{json.dumps(sample)}"
                )
                count += 1
        file.write("" if internvl else "\n]\n")
    if internvl:
        meta = target.with_name("meta.json")
        entry = {
            "root": str(target.parent),
            "annotation": str(target),
            "data_augment": False,
            "repeat_time": 1,
        }
        write_json(
            meta, (read_json(meta) if meta.exists() else {}) | {target.stem: entry | {"length": count}}
        )


@typed_call
def export_scenes(
    scenes: StrPath,
    out: StrPath,
    format: str,
    *,
    with_recordings: bool = False,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a folder that stands alone, and return its table or conversations' file."""
    if format not in FORMATS:
        raise DriveLeoError(f"--format is {format!r}; give {', '.join(FORMATS)}.")
    folder, split, bad = output_folder(out), Path(scenes).stem, BadInput(skip_bad)
    if format == "lingoqa":
        split = split if split in ("val", "test") else "train"
        target = folder / ("action" if split == "train" else "evaluation") / f"{split}.parquet"
    else:
        target = folder / f"{split}_{format}.{'jsonl' if format == 'internvl' else 'json'}"
    if os.path.realpath(scenes) == str(target):
        raise DriveLeoError(f"{target} is both read and written; give another --out.")
    originals, copies = read_scenes(scenes), []
    paths = [frame.path for scene in originals for frame in scene.frames]
    inside = os.path.join(target.parent, "images", split, "")
    if any(path.startswith(inside) for path in paths):
        raise DriveLeoError(f"{inside} holds the frames that are being exported; give another --out.")
    if not os.path.isdir(inside):
        require_space(
            folder, sum(os.path.getsize(path) for path in paths if os.path.isfile(path)), "The export"
        )
    recordings: dict[str, str] | None = {} if with_recordings else None
    for scene in track(originals, "Copying frames", "scene"):
        with bad.guard(f"{scenes}, scene {scene.id!r}"):
            copies.append(_copied(scene, target.parent, split, recordings))
    if not copies:
        raise DriveLeoError(f"Every scene of {scenes} was left out, first: {bad.skipped[0]}")
    if format == "lingoqa":
        _write_lingoqa(copies, target)
    else:
        _write_conversations(copies, target, format == "internvl")
    list_skipped(folder, bad.skipped)
    if not with_recordings and any(scene.recording for scene in originals):
        notify(
            "The frames were copied, but not the videos that they came from; --with-recordings copies those."
        )
    if blank := sum(sum(not q.answers for q in scene.questions) + (not scene.questions) for scene in copies):
        notify(
            f"Entries with no question or no answer ({blank:,} in all) are written empty; "
            "don't train on them."
        )
    return target
