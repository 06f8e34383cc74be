"""Taking up a predictions file where it stopped, and refusing one that another run began."""

import csv
import hashlib
import io
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from drive_leo.errors import DriveLeoError
from drive_leo.predictions import OFFICIAL_COLUMNS, Key, Prediction, read_record, record_path, with_details
from drive_leo.progress import notify
from drive_leo.prompts.frames import choose_frames, moments
from drive_leo.scenes import Frame, Scene
from drive_leo.tables import clean_text
from drive_leo.workflows.predict.answering import Method

# Where a model lies and runs, and what it caches, do not make it another model.
_INCIDENTAL = frozenset({"model", "device", "endpoint", "feature_cache"})
_REMEDY = "give another --out, or delete the file to start again"


@contextmanager
def sole_writer(out: Path) -> Iterator[None]:
    """Refuse at once if another process is writing `out`."""
    out.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out.with_name(f".{out.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DriveLeoError(f"Another run is writing {out}; wait for it, or give another --out.") from None
    try:
        yield
    finally:
        with suppress(PermissionError):  # Windows removes no open file.
            Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def earlier_record(out: Path) -> dict[str, Any] | None:
    """The record of the run that began `out`, or None where there is nothing to take up."""
    if not out.exists() or not out.stat().st_size:
        return None
    record = read_record(out)
    if record is None:
        raise DriveLeoError(f"{out} exists, with no {record_path(out).name} to say what made it; {_REMEDY}.")
    return record


def _settings(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{inner}", setting) for inner, setting in _settings(value))
        elif name not in _INCIDENTAL:
            yield name, value


def _refuse_changes(out: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{name} was {before.get(name)!r:.60}, and is now {now.get(name)!r:.60}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]
    if changes:
        raise DriveLeoError(f"{out} was begun with other settings ({'; '.join(changes)}); {_REMEDY}.")


def input_digests(
    scenes: Sequence[Scene],
    shown: Sequence[Sequence[Frame]],
    method: Method,
    model: Mapping[str, Any],
) -> dict[str, str]:
    """A record's `inputs`: by scene, what decides its answers besides each question's own wording.

    Only the frames that the model sees count, since clips share frames and one that is mended must not
    disturb the clips that passed it over.
    """
    choice = model.get("prompt", {}).get("frames")
    digests = {}
    for scene, frames in zip(scenes, shown, strict=True):
        with suppress(DriveLeoError):
            frames = choose_frames(frames, choice) if choice else frames
        if frames and method.control == "last-frame":
            frames = moments(frames)[-1]
        parents = {question.id: question.parent for question in scene.questions if question.parent}
        inputs: list[Any] = [[_frame_identity(frame) for frame in frames], parents]
        if method.visual_contribution:
            inputs += [question.answers[:1] for question in scene.questions]
        if method.latin_square:
            inputs += [question.question for question in scene.questions]
        if method.unanswered_only:
            inputs += [(q.question, q.answers[:1]) for q in scene.questions if q.id in parents.values()]
        digests[clean_text(scene.id)] = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12]
    return digests


def _frame_identity(frame: Frame) -> tuple[object, ...]:
    size = os.path.getsize(frame.path) if os.path.isfile(frame.path) else None
    return os.path.basename(frame.path), size, frame.time, frame.camera


def _changed_scenes(
    before: Mapping[str, Any], now: Mapping[str, Any], answered: Collection[Key] | None
) -> Iterator[str]:
    if "inputs" not in before or answered is None:
        if before["scenes"]["fingerprint"] != now["scenes"]["fingerprint"]:
            yield f"{before['scenes']['path']}, as it was then"
        return
    old, new = (
        {
            (scene, name): digest
            for scene, asked in record["questions"].items()
            for name, digest in asked.items()
        }
        for record in (before, now)
    )
    for key in old | new:
        scene, name = key
        if key not in old:
            yield f"question {name!r} of scene {scene!r} is new"
        elif key not in answered:
            continue
        elif old[key] != new.get(key):
            change = "edited" if key in new else "gone"
            yield f"question {name!r} of scene {scene!r} was answered, and is {change}"
        elif before["inputs"][scene] != now["inputs"][scene]:
            yield f"scene {scene!r} was answered, and its frames or conversation have changed"


def check_same_questions(
    out: Path, before: Mapping[str, Any], now: Mapping[str, Any], answered: Collection[Key] | None = None
) -> None:
    """All that can be checked before the model is loaded. What is not `answered` may be mended or removed."""
    _refuse_changes(out, before["method"], now["method"])
    for change in _changed_scenes(before, now, answered):
        raise DriveLeoError(f"{out} was begun on other scenes ({change}); {_REMEDY}.")


def recorded_model(record: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """A record's model. One from before `--dtype` ran under `auto`, which another `dtype` must agree with."""
    usual = {"dtype": "bf16" if "gpu" in record["peak_memory"] else "fp32"}
    return {**({} if dtype == "auto" else usual), **record["model"]}


def check_same_model(out: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Compare two descriptions of a model."""
    old, new = dict(_settings(before)), dict(_settings(now))
    if "dtype" not in old or "dtype" not in new:
        old["dtype"] = new["dtype"] = None
    same_weights = old.pop("weights") == new.pop("weights")
    if same_weights or before["model"] == now["model"]:
        _refuse_changes(out, old, new)
    if not same_weights:
        raise DriveLeoError(
            f"{out} was begun with another model ({before['model']}, as it was then); {_REMEDY}."
        )
    if before.get("endpoint") != now.get("endpoint"):
        notify(
            f"note: {out} was begun at {before['endpoint']}; {now['endpoint']} is taken to be the same model."
        )


def finished_rows(out: Path) -> list[Prediction]:
    """The rows exactly as they were written, less a last one that an interruption tore."""
    text = out.read_bytes().decode("utf-8-sig", errors="replace")
    rows: list[list[str]] = []
    try:
        for row in filter(None, csv.reader(io.StringIO(text, newline=""), strict=True)):
            rows.append(row)
        if not text.endswith("\n"):
            del rows[-1:]
    except csv.Error as error:
        if "unexpected end of data" not in str(error):
            rows = []
    if not rows or tuple(rows[0]) != OFFICIAL_COLUMNS or any(len(row) != len(rows[0]) for row in rows):
        raise DriveLeoError(f"{out} is no longer as predict wrote it; {_REMEDY}.")
    return with_details(out, (Prediction(scene, question, answer) for question, scene, answer in rows[1:]))
