"""Answer every question in a scene file, into LingoQA's CSV, and go on where an earlier run stopped."""

import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from drive_leo import predictions as files
from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath, file_digest
from drive_leo.inference.interface import Predictor
from drive_leo.predictions import Key, Prediction, key_of
from drive_leo.progress import notify, progress_bar
from drive_leo.scenes import Scene, fingerprint, read_scenes
from drive_leo.workflows import resuming
from drive_leo.workflows.answering import CONTROLS, Job, Method, Outcome, shown_frames
from drive_leo.workflows.workers import Workers, started_workers

_RECORD_EVERY_SECONDS = 30
_SKIPS_SHOWN = 20


def predict(
    scenes: StrPath,
    model: StrPath | Predictor = "leo-small",
    out: StrPath = "predictions.csv",
    *,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
    control: str | None = None,
    visual_contribution: bool = False,
    latin_square: bool = False,
    table: StrPath | None = None,
    skip_bad: bool = False,
    nproc: int = 1,
) -> list[Prediction]:
    """Write the answers to `out`, with a record of the run beside it, and return them in the scenes' order.

    `model` is what `load_predictor` takes, with `device` and `settings`, or what it returns.
    """
    out = Path(out)
    _check_arguments(Path(scenes), out, table, control, nproc)
    asked = [scene for scene in read_scenes(scenes) if scene.questions]
    if not asked:
        raise DriveLeoError(f"{scenes} holds no questions; prepare it again with --questions TABLE.")
    keys = [key_of(scene.id, question.id) for scene in asked for question in scene.questions]
    seed = (settings or {}).get("seed", 0)
    frames = shown_frames(asked, control, seed)
    record: dict[str, Any] = {
        "scenes": {
            "path": os.path.abspath(scenes),
            "fingerprint": fingerprint(asked),
            "scenes": len(asked),
            "questions": len(keys),
        },
        "method": {
            "control": control,
            "visual_contribution": visual_contribution,
            "latin_square": latin_square,
        },
    }
    if control == "shuffled":
        record["method"]["shuffle_seed"] = seed
    with _sole_writer(out):
        done: dict[Key, Prediction] = {}
        if earlier := resuming.earlier_record(out):
            resuming.check_same_questions(out, earlier, record)
            done = _kept_rows(out, keys)
        jobs = _jobs(asked, frames, done)
        method = Method(control, visual_contribution, latin_square, skip_bad)
        with started_workers(model, device, settings, method, min(nproc, max(1, len(jobs)))) as workers:
            record["model"] = json.loads(json.dumps(workers.description))
            if earlier:
                resuming.check_same_model(out, earlier["model"], record["model"])
                notify(f"Resuming {out}: {len(done):,} of {len(keys):,} questions are answered.")
            if jobs or not (earlier and earlier["complete"]):
                spent = earlier or {"seconds": 0.0, "peak_memory": {}, "tiles": {}}
                record |= {name: spent[name] for name in ("seconds", "peak_memory", "tiles")}
                record |= {"nproc": nproc, "versions": files.versions(), "complete": False, "skipped": []}
                run = _Run(out, record, done, (settings or {}).get("feature_cache"))
                run.answer(workers, jobs, len(asked), min(nproc, len(jobs)))
                run.finish(keys)
    answers = [done[key] for key in keys if key in done]
    if table is not None:
        files.write_table(table, asked, answers)
    return answers


def _check_arguments(scenes: Path, out: Path, table: StrPath | None, control: str | None, nproc: int) -> None:
    if control not in (None, *CONTROLS):
        raise DriveLeoError(f"There is no control named {control!r}; choose from {', '.join(CONTROLS)}.")
    if nproc < 1:
        raise DriveLeoError(f"--nproc is {nproc}; give 1 or more.")
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise DriveLeoError(f"--out {out} is not the name of a CSV file; give one that ends in .csv.")
    if table is None:
        return
    if Path(table).is_dir() or Path(table).suffix.lower() not in (".csv", ".tsv"):
        raise DriveLeoError(f"--table {table} must name a .csv or .tsv file; spreadsheets open both.")
    if Path(table).resolve() in (out.resolve(), scenes.resolve()):
        raise DriveLeoError(f"--table {table} would overwrite the predictions or scenes; give another name.")


@contextmanager
def _sole_writer(out: Path) -> Iterator[None]:
    out.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out.with_name(f".{out.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DriveLeoError(f"Another run is writing {out}; wait for it, or give another --out.") from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _kept_rows(out: Path, keys: Sequence[Key]) -> dict[Key, Prediction]:
    rows = resuming.finished_rows(out)
    kept = {row.key: row for row in rows}
    if len(kept) < len(rows) or not kept.keys() <= set(keys):
        raise DriveLeoError(f"{out} has rows that predict did not write; remove them, or give another --out.")
    return kept


def _jobs(scenes: Sequence[Scene], frames: Sequence[Any], done: Mapping[Key, Prediction]) -> list[Job]:
    jobs = []
    for scene, shown in zip(scenes, frames, strict=True):
        rows = ((question.id, done.get(key_of(scene.id, question.id))) for question in scene.questions)
        answered = {question_id: row.answer for question_id, row in rows if row}
        if len(answered) < len(scene.questions):
            jobs.append(Job(scene, shown, answered))
    return jobs


def _folder_bytes(folder: StrPath | None) -> int:
    paths = Path(folder).rglob("*") if folder else ()
    return sum(path.stat().st_size for path in paths if path.is_file())


class _Run:
    """The one writer of a run's files. Each scene's rows are on disk before the next is counted."""

    def __init__(
        self, out: Path, record: dict[str, Any], done: dict[Key, Prediction], cache: StrPath | None
    ) -> None:
        self.out, self.record, self.done, self.cache = out, record, done, cache
        self.clock = time.monotonic()
        self.written = 0

    def answer(self, workers: Workers, jobs: Sequence[Job], scenes: int, width: int) -> None:
        self._save_record()
        files.write_predictions(self.out, list(self.done.values()))
        cached, started = _folder_bytes(self.cache), time.monotonic()
        notify(f"Scenes to answer: {len(jobs):,}.")
        outcomes, count, measured = workers.run(jobs), 0, 0
        try:
            # One answered scene from each worker is enough for a first estimate.
            for outcome in outcomes:
                self._add(outcome)
                count, measured = count + 1, measured + bool(outcome.predictions)
                if measured == width:
                    break
            if count < len(jobs):
                self._estimate(measured, len(jobs) - count, time.monotonic() - started, cached)
            with progress_bar("Answering", scenes, "scene", done=scenes - len(jobs) + count) as bar:
                for outcome in outcomes:
                    self._add(outcome)
                    bar.update()
        finally:
            self._save_record()

    def _add(self, outcome: Outcome) -> None:
        # Details go first: a row in the CSV is what marks a question as done.
        for path, text in (
            (files.details_path(self.out), files.format_details(outcome.predictions)),
            (self.out, files.format_rows(outcome.predictions)),
        ):
            if text:
                with path.open("ab") as file:
                    self.written += file.write(text.encode())
        self.done.update((row.key, row) for row in outcome.predictions)
        self.record["skipped"] += [
            {"segment_id": outcome.scene_id, "question_id": question_id, "reason": reason}
            for question_id, reason in outcome.skipped.items()
        ]
        if outcome.tiles is not None:
            self.record["tiles"] = dict(Counter(self.record["tiles"]) + Counter([str(outcome.tiles)]))
        self.record["peak_memory"] = dict(Counter(self.record["peak_memory"]) | Counter(outcome.memory))
        if time.monotonic() - self.clock > _RECORD_EVERY_SECONDS:
            self._save_record()

    def _estimate(self, measured: int, left: int, seconds: float, cached: int) -> None:
        scale = left / measured
        disk = (self.written + max(0, _folder_bytes(self.cache) - cached)) * scale
        notify(
            f"Estimate for the remaining {left:,}: about {timedelta(seconds=round(seconds * scale))} "
            f"(h:mm:ss) and {tqdm.format_sizeof(disk, 'B')} of disk."
        )

    def _save_record(self) -> None:
        now = time.monotonic()
        self.record["seconds"] = round(self.record["seconds"] + now - self.clock, 3)
        self.clock = now
        files.write_record(self.out, self.record)

    def finish(self, keys: Sequence[Key]) -> None:
        rows = [self.done[key] for key in keys if key in self.done]
        files.write_predictions(self.out, rows)
        self.record |= {"complete": len(rows) == len(keys), "digest": file_digest(self.out)}
        self._save_record()
        if cut := sum(row.cut_short for row in rows):
            notify(f"{cut:,} of {len(rows):,} answers were cut short; --max-new-tokens allows longer ones.")
        if skipped := self.record["skipped"]:
            reasons = defaultdict(list)
            for entry in skipped:
                reasons[entry["segment_id"], entry["reason"]].append(entry["question_id"])
            for (scene_id, reason), ids in list(reasons.items())[:_SKIPS_SHOWN]:
                which = f"question {ids[0]!r}" if len(ids) == 1 else f"{len(ids)} questions"
                notify(f"Left out {which} of scene {scene_id!r}: {reason}")
            notify(f"Questions left out: {len(skipped):,}; {files.record_path(self.out)} lists them all.")
        if not rows:
            raise DriveLeoError("No question could be answered; mend what is listed above.")
