"""Writing a prediction run as it goes: its rows, its record, and what the user is told of it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from drive_leo import predictions as files
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine
from drive_leo.launch.crew import Crew
from drive_leo.predictions import Key, Prediction
from drive_leo.progress import counted, notify, progress_bar
from drive_leo.storage.files import StrPath, file_digest, writing_to
from drive_leo.workflows.predict.answering import Outcome, answer_tasks, note_flaws
from drive_leo.workflows.predict.tasks import Method, SceneTask

_RECORD_EVERY_SECONDS = 30
_SKIPS_SHOWN = 20


def _folder_bytes(folder: StrPath | None) -> int:
    paths = Path(folder).rglob("*") if folder else ()
    return sum(path.stat().st_size for path in paths if path.is_file())


class _Estimate:
    """Says, once, what the rest will take.

    Scenes that begin together end together, having done much of the next ones' work. So it times one round
    of `concurrency` scenes, from just before the first round's end to the same point of the second.
    """

    def __init__(self, concurrency: int, disk: Callable[[], int]) -> None:
        self._round, self._disk, self._scenes = concurrency, disk, 0
        self._started, self._bytes = time.monotonic(), disk()

    def count_scene(self, left: int) -> None:
        self._scenes += 1
        if self._scenes == self._round - 1:
            self._started, self._bytes = time.monotonic(), self._disk()
        elif self._scenes == 2 * self._round - 1 and left:
            rounds = left / self._round
            span = timedelta(seconds=round((time.monotonic() - self._started) * rounds))
            disk = tqdm.format_sizeof(max(0, self._disk() - self._bytes) * rounds, "B")
            notify(f"Estimate for the remaining {left:,}: about {span} (h:mm:ss) and {disk} of disk.")


class Recorder:
    """The one writer of a run's files. Each scene's rows are on disk before the next is counted."""

    def __init__(
        self, out: Path, record: dict[str, Any], done: dict[Key, Prediction], cache: StrPath | None
    ) -> None:
        self.out, self.record, self.done, self.cache = out, record, done, cache
        self.clock = time.monotonic()
        self.written = 0

    def answer(self, crew: Crew[Engine], method: Method, tasks: Sequence[SceneTask], scenes: int) -> None:
        # In this order, a kill leaves no rows beside a record that is not theirs, and none without a record.
        if self.done:
            files.write_predictions(self.out, list(self.done.values()))
            self._save_record()
        else:
            self.out.unlink(missing_ok=True)
            self._save_record()
            files.write_predictions(self.out, [])
        notify(f"Scenes to answer: {len(tasks):,}.")
        unsettled = {task.scene.id: len(task.left) for task in tasks}
        estimate = _Estimate(
            crew.size * crew.worker.concurrency, lambda: self.written + _folder_bytes(self.cache)
        )
        try:
            with (
                progress_bar("Answering", scenes, "scene", done=scenes - len(tasks)) as bar,
                closing(crew.map(partial(answer_tasks, method), tasks)) as outcomes,
            ):
                bar.smoothing = 0  # Scenes end in bursts, so only the mean rate says anything.
                for outcome in outcomes:
                    self._add(outcome)
                    unsettled[outcome.scene_id] -= len(outcome.predictions) + len(outcome.skipped)
                    if unsettled[outcome.scene_id]:
                        continue
                    del unsettled[outcome.scene_id]
                    bar.update()
                    if outcome.predictions:
                        estimate.count_scene(left=len(unsettled))
        finally:
            self._save_record()

    def _add(self, outcome: Outcome) -> None:
        # Details go first: a row in the CSV is what marks a question as done.
        for path, text in (
            (files.details_path(self.out), files.format_details(outcome.predictions)),
            (self.out, files.format_rows(outcome.predictions)),
        ):
            if text:
                with writing_to(path), path.open("ab") as file:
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
        note_flaws(rows)
        if skipped := self.record["skipped"]:
            reasons = defaultdict(list)
            for entry in skipped:
                reasons[entry["segment_id"], entry["reason"]].append(entry["question_id"])
            for (scene_id, reason), ids in list(reasons.items())[:_SKIPS_SHOWN]:
                which = f"question {ids[0]!r}" if len(ids) == 1 else counted(len(ids), "question")
                notify(f"Left out {which} of scene {scene_id!r}: {reason}")
            notify(f"Questions left out: {len(skipped):,}; {files.record_path(self.out)} lists them all.")
        if not rows:
            raise DriveLeoError("No question could be answered; mend what is listed above.")
