"""Writing scenes in other trainers' formats, with copies of their frames."""

import filecmp
import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.media.images import check_image, read_image
from drive_leo.media.jpeg import save_jpeg
from drive_leo.media.video import frame_folder, probe
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Question, Scene, read_scenes
from drive_leo.storage.files import StrPath, read_json, replacing, write_json
from drive_leo.storage.outputs import claim, locked

from .common.archives import require_space
from .common.details import DETAILS_KEY, Details, TurnDetails, details_of
from .common.paths import IMAGE_SUFFIXES
from .common.results import SKIPPED_FILE, BadInput, output_folder, say_skipped, stage_skipped
from .llava.writing import samples_of

FORMATS = ("internvl", "llava", "lingoqa")


def _folder_name(scene_id: str) -> str:
    """An id may hold anything, and some disks ignore letter case."""
    plain = re.sub(r"[^a-z0-9_-]", "_", scene_id.lower())[:80]
    return plain if plain == scene_id else f"{plain}-{hashlib.sha256(scene_id.encode()).hexdigest()[:10]}"


def _copy_image(source: str, stem: Path) -> Path:
    stem.parent.mkdir(parents=True, exist_ok=True)
    suffix = Path(source).suffix.lower()
    if suffix not in (".heic", ".heif"):
        return shutil.copyfile(source, stem.with_suffix(suffix * (suffix in IMAGE_SUFFIXES)))
    # Other trainers don't read HEIC.
    save_jpeg(read_image(source), target := stem.with_suffix(".jpg"))
    return target


class _Copier:
    """Copies media for the file in `folder`. Frames wait in `staged`, which will become `images` there."""

    def __init__(self, folder: Path, images: str, staged: Path, with_recordings: bool) -> None:
        self.folder, self._images, self._staged = folder, images, staged
        self._recording = cache(self._copy_recording) if with_recordings else None

    def _copy_recording(self, source: str) -> str:
        """Its folder is named by its content, so exports can share it."""
        probe(source)
        target = frame_folder(source, self.folder / "videos") / Path(source).name
        if not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
            with replacing(target) as partial:
                shutil.copyfile(source, partial)
        return str(target)

    def copied(self, scene: Scene) -> Scene:
        """Only what decodes as an image or a video is copied."""
        for frame in scene.frames:
            check_image(frame.path)
        recording = None
        if scene.recording and self._recording:
            recording = replace(scene.recording, path=self._recording(scene.recording.path))
        frames = (
            replace(frame, path=str(_copy_image(frame.path, self._staged / _folder_name(scene.id) / str(n))))
            for n, frame in enumerate(scene.frames)
        )
        return replace(scene, frames=tuple(frames), recording=recording)

    def names(self, scene: Scene) -> list[str]:
        return [f"{self._images}/{Path(f.path).relative_to(self._staged).as_posix()}" for f in scene.frames]


def _write_lingoqa(scenes: Sequence[Scene], copier: _Copier, target: Path) -> None:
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
        images, details = copier.names(scene), details_of(scene, str(copier.folder))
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
    pq.write_table(pa.table(used), target)


def _write_conversations(scenes: Sequence[Scene], copier: _Copier, target: Path, internvl: bool) -> int:
    count = 0
    with target.open("w", encoding="utf-8") as file:
        for scene in track(scenes, "Writing conversations", "scene"):
            for sample in samples_of(scene, copier.names(scene), copier.folder, internvl):
                line = json.dumps(sample)
                file.write(f"{line}\n" if internvl else f"{',' if count else '['}\n{line}")
                count += 1
        file.write("" if internvl else "\n]\n")
    return count


def _data_sets(meta: Path) -> dict[str, dict[str, Any]]:
    """InternVL's list, which other exports and the user share."""
    listed = read_json(meta) if meta.exists() else {}
    if isinstance(listed, dict) and all(
        isinstance(one, dict) and "annotation" in one for one in listed.values()
    ):
        return listed
    raise DriveLeoError(
        f"{meta} is not InternVL's list of data sets; write somewhere else, or add --overwrite."
    )


def _say_what_differs(originals: Sequence[Scene], format: str, with_recordings: bool) -> None:
    questions = [question for scene in originals for question in scene.questions]
    if not with_recordings and any(scene.recording for scene in originals):
        notify(
            "The frames were copied, but not the videos that they came from; --with-recordings copies those."
        )
    if blank := sum(not q.answers for q in questions) + sum(not scene.questions for scene in originals):
        notify(
            f"Entries with no question or no answer ({blank:,} in all) are written empty; "
            "don't train on them."
        )
    if format == "lingoqa":
        if any(s.state or s.system for s in originals) or any(q.reasoning or not q.learn for q in questions):
            notify(
                "LingoQA's layout has no place for a state, a system prompt, reasoning or an answer that is "
                f"not learnt; they are in the column {DETAILS_KEY}, which only drive-leo reads."
            )
    elif unlearnt := sum(not q.learn for q in questions):
        notify(
            f'"loss": false marks {counted(unlearnt, "answer")} not to be learnt. ms-swift obeys it; '
            "check that your trainer does."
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
    originals, images, meta = read_scenes(scenes), target.parent / "images" / split, folder / "meta.json"
    paths = [frame.path for scene in originals for frame in scene.frames]
    if any(path.startswith(os.path.join(images, "")) for path in paths):
        raise DriveLeoError(f"{images} holds the frames that are being exported; give another --out.")
    skipped, listed, copies = f"{split}_{SKIPPED_FILE}", dict[str, dict[str, Any]](), []
    names = [os.path.relpath(path, folder) for path in (target, images)]
    with ExitStack() as stack:
        if format == "internvl":
            stack.enter_context(locked(meta))
            with suppress(*[DriveLeoError] * overwrite):
                listed = _data_sets(meta)
        outputs = stack.enter_context(
            claim(out, "export", names=[*names, f"*{SKIPPED_FILE}"], inputs=[scenes], overwrite=overwrite)
        )
        require_space(folder, sum(map(os.path.getsize, filter(os.path.isfile, paths))), "The export")
        copier = _Copier(target.parent, f"images/{split}", outputs.path(names[1]), with_recordings)
        for scene in track(originals, "Copying frames", "scene"):
            with bad.guard(f"{scenes}, scene {scene.id!r}"):
                copies.append(copier.copied(scene))
        if not copies:
            raise DriveLeoError(f"Every scene of {scenes} was left out, first: {bad.skipped[0]}")
        stage_skipped(outputs, bad.skipped, skipped)
        if format == "lingoqa":
            _write_lingoqa(copies, copier, outputs.path(names[0]))
        else:
            count = _write_conversations(copies, copier, outputs.path(names[0]), format == "internvl")
        if format == "internvl":
            entry = {"data_augment": False, "repeat_time": 1} | listed.get(target.stem, {})
            entry |= {"root": str(folder), "annotation": str(target), "length": count}
            write_json(meta, listed | {target.stem: entry})
    say_skipped(bad.skipped, Path(out, skipped))
    _say_what_differs(originals, format, with_recordings)
    return target
