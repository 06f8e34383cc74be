"""Answer every question in a scene file, into LingoQA's CSV, and go on where an earlier run stopped."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from drive_leo import predictions as files
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine
from drive_leo.launch.crew import Crew
from drive_leo.predictions import Key, Prediction, key_of
from drive_leo.progress import counted, notify
from drive_leo.scenes import Frame, Question, Scene, fingerprint, read_scenes
from drive_leo.storage.files import StrPath
from drive_leo.workflows.engines import AnyModel, on_engines
from drive_leo.workflows.predict import resuming
from drive_leo.workflows.predict.answering import CONTROLS, Method, SceneTask, shown_frames
from drive_leo.workflows.predict.recording import Recorder


def predict(
    scenes: StrPath,
    model: AnyModel = "leo-small",
    out: StrPath = "predictions.csv",
    *,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
    control: str | None = None,
    visual_contribution: bool = False,
    latin_square: bool = False,
    table: StrPath | None = None,
    skip_bad: bool = False,
    unanswered_only: bool = False,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> list[Prediction]:
    """Write the answers to `out`, with a record of the run beside it, and return them in the scenes' order.

    `model` is what `load` takes, with `device`, `dtype` and `settings`, or what it returns.
    `unanswered_only` passes over questions that have a reference, which is then their follow-ups' history.
    With `nnodes`, call it on each machine, with torchrun's flags as `train` takes them. One machine writes
    the answers and returns them, and the others return none.
    """
    out, settings = Path(out), dict(settings or {})
    check_arguments(scenes, out, table, control)
    method = Method(control, visual_contribution, latin_square, skip_bad, unanswered_only)
    lead = partial(_lead, scenes, out, table, method, settings, dtype)
    ranks: dict[str, Any] = {"nproc": nproc, "nnodes": nnodes, "torchrun": torchrun}
    return on_engines(lead, model, device=device, dtype=dtype, settings=settings, **ranks) or []


def check_arguments(scenes: StrPath, out: Path, table: StrPath | None, control: str | None) -> None:
    if control not in (None, *CONTROLS):
        raise DriveLeoError(f"There is no control named {control!r}; choose from {', '.join(CONTROLS)}.")
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise DriveLeoError(f"--out {out} is not the name of a CSV file; give one that ends in .csv.")
    if table is None:
        return
    if Path(table).is_dir() or Path(table).suffix.lower() not in (".csv", ".tsv"):
        raise DriveLeoError(f"--table {table} must name a .csv or .tsv file; spreadsheets open both.")
    if Path(table).resolve() in (out.resolve(), Path(scenes).resolve()):
        raise DriveLeoError(f"--table {table} would overwrite the predictions or scenes; give another name.")


def _lead(
    scenes: StrPath,
    out: Path,
    table: StrPath | None,
    method: Method,
    settings: Mapping[str, Any],
    dtype: str,
    crew: Crew[Engine],
) -> list[Prediction]:
    """The part of a run that one process does: checking it, sharing out its scenes and writing its files."""
    asked = [scene for scene in read_scenes(scenes) if _wanted(scene, method)]
    if not asked:
        which = " without an answer" * method.unanswered_only
        raise DriveLeoError(f"{scenes} holds no questions{which}; prepare it again with --questions TABLE.")
    keys = [key_of(scene.id, question.id) for scene in asked for question in _wanted(scene, method)]
    seed = settings.get("seed", 0)
    frames = shown_frames(asked, method.control, seed)
    record = _new_record(scenes, asked, len(keys), method, seed)
    with resuming.sole_writer(out):
        done: dict[Key, Prediction] = {}
        if earlier := resuming.earlier_record(out):
            record["inputs"] = resuming.input_digests(asked, frames, method, earlier["model"])
            done = _kept_rows(out, earlier, record, keys)
        tasks = _tasks(asked, frames, done, method)
        record["model"] = json.loads(json.dumps(crew.worker.describe()))
        if earlier:
            resuming.check_same_model(out, resuming.recorded_model(earlier, dtype), record["model"])
            notify(f"Resuming {out}: {len(done):,} of {counted(len(keys), 'question')} answered.")
        else:
            record["inputs"] = resuming.input_digests(asked, frames, method, record["model"])
        if tasks or not (earlier and earlier["complete"]):
            spent = earlier or {"seconds": 0.0, "peak_memory": {}, "tiles": {}}
            record |= {name: spent[name] for name in ("seconds", "peak_memory", "tiles")}
            record |= {"nproc": crew.size, "versions": files.versions(), "complete": False, "skipped": []}
            # The long lists go last, so that a person who opens the record finds the rest.
            for name in ("questions", "inputs"):
                record[name] = record.pop(name)
            recorder = Recorder(out, record, done, settings.get("feature_cache"))
            recorder.answer(crew, method, tasks, len(asked))
            recorder.finish(keys)
    answers = [done[key] for key in keys if key in done]
    if table is not None:
        files.write_table(table, asked, answers)
    return answers


def _wanted(scene: Scene, method: Method) -> list[Question]:
    return [question for question in scene.questions if not (method.unanswered_only and question.answers)]


def _new_record(
    path: StrPath, scenes: Sequence[Scene], questions: int, method: Method, seed: int
) -> dict[str, Any]:
    how = {name: getattr(method, name) for name in ("control", "visual_contribution", "latin_square")}
    if method.control == "shuffled":
        how["shuffle_seed"] = seed
    if method.unanswered_only:
        how["unanswered_only"] = True
    return {
        "scenes": {
            "path": os.path.abspath(path),
            "fingerprint": fingerprint(scenes),
            "scenes": len(scenes),
            "questions": questions,
        },
        "method": how,
        "questions": files.question_digests(scenes),
    }


def _kept_rows(
    out: Path, earlier: Mapping[str, Any], record: Mapping[str, Any], keys: Sequence[Key]
) -> dict[Key, Prediction]:
    rows = resuming.finished_rows(out)
    kept = {row.key: row for row in rows}
    resuming.check_same_questions(out, earlier, record, kept)
    if len(kept) < len(rows) or not kept.keys() <= set(keys):
        raise DriveLeoError(f"{out} has rows that predict did not write; remove them, or give another --out.")
    return kept


def _tasks(
    scenes: Sequence[Scene],
    frames: Sequence[tuple[Frame, ...]],
    done: Mapping[Key, Prediction],
    method: Method,
) -> list[SceneTask]:
    tasks = []
    for scene, shown in zip(scenes, frames, strict=True):
        answered = {q.id: q.answers[0] for q in scene.questions if method.unanswered_only and q.answers}
        rows = ((question.id, done.get(key_of(scene.id, question.id))) for question in scene.questions)
        answered |= {question_id: row.answer for question_id, row in rows if row}
        if len(answered) < len(scene.questions):
            tasks.append(SceneTask(scene, shown, answered))
    return tasks
