"""Score a predictions file: every metric with its interval, a breakdown by kind, and what produced it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.bootstrap import RESAMPLES, Bootstrap, Measure
from drive_leo.evaluation.judge import Judge
from drive_leo.evaluation.metrics import JUDGE, Marker, chosen_metrics
from drive_leo.evaluation.references import Reference, References, line_up, read_references
from drive_leo.evaluation.results import RESULT_FORMAT_VERSION, Result, check_result_path, write_result
from drive_leo.evaluation.rules import CHOICE_RULE
from drive_leo.files import StrPath, file_digest
from drive_leo.predictions import read_record, versions
from drive_leo.progress import notify

FEW_SCENES = 30


class IncompleteScores(DriveLeoError):
    """A metric or judge that was asked for by name could not be had. `result` holds all the rest."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


@dataclass(frozen=True)
class Scoring:
    """The choices that `score`, `compare`, `report` and `evaluate` share."""

    metrics: str | Iterable[str] | None = None
    judge: StrPath | Judge | None = None
    device: str = "auto"
    allow_missing: bool = False
    allow_duplicates: bool = False
    bootstrap: Bootstrap = Bootstrap()  # noqa: RUF009 (it is frozen)

    def mark(self, predictions: Sequence[StrPath], references: StrPath | None) -> tuple[References, Marker]:
        names = chosen_metrics(self.metrics)
        if self.judge is not None and JUDGE not in names:
            names.insert(0, JUDGE)
        wanted = read_references(references or _scenes_of(predictions[0]))
        runs = [
            line_up(path, wanted, allow_missing=self.allow_missing, allow_duplicates=self.allow_duplicates)
            for path in predictions
        ]
        marker = Marker(wanted.items, runs)
        marker.mark(names, self.judge, self.device)
        if self.metrics is None:
            # That the data has no recurring closed questions is no fault to report.
            marker.unavailable.pop("balanced_choice", None)
        return wanted, marker

    def settle(self, result: Result) -> Result:
        """Say what could not be scored, and fail if any of it was asked for by name."""
        reasons = defaultdict(list)
        for name, reason in result["unavailable"].items():
            reasons[reason].append(name)
        failures = []
        for reason, names in reasons.items():
            line = f"Not scored: {', '.join(names)}. {reason}"
            if self.metrics is not None or (JUDGE in names and self.judge is not None):
                failures.append(line)
            else:
                notify(line)
        if failures:
            raise IncompleteScores(" ".join(failures), result)
        return result

    def summary(self, references: References, marker: Marker) -> Result:
        """What every result says of its questions, verdicts and intervals."""
        scenes = len({item.key[0] for item in references.items})
        judge, notes = marker.judge, []
        if judge and not judge.is_lingo_judge:
            notes.append(
                f"The judge {judge.name} is not Lingo-Judge: don't compare it with published scores."
            )
        if references.unscored:
            notes.append(f"Questions with no reference, which are not scored: {len(references.unscored):,}.")
        if scenes == 1:
            notes.append("One scene gives no interval.")
        elif scenes < FEW_SCENES:
            notes.append(f"With only {scenes} scenes, the intervals are likely to be too narrow.")
        return {
            "version": RESULT_FORMAT_VERSION,
            "questions": len(references.items),
            "scenes": scenes,
            "judge": judge and {"name": judge.name, "is_lingo_judge": judge.is_lingo_judge},
            "verdicts": judge.label if judge else f"the choice rule ({CHOICE_RULE})",
            "references": {"path": references.path, "fingerprint": references.fingerprint},
            "bootstrap": asdict(self.bootstrap),
            "versions": versions(),
            "unavailable": marker.unavailable,
            "notes": notes,
        }

    def results(self, predictions: Sequence[StrPath], references: StrPath | None) -> list[Result]:
        """A result for each file, not yet settled."""
        wanted, marker = self.mark(predictions, references)
        return [self._result(path, wanted, marker, index) for index, path in enumerate(predictions)]

    def _scores(self, items: Sequence[Reference], measures: dict[str, Measure]) -> Result:
        measures = {name: measure for name, measure in measures.items() if measure.value is not None}
        intervals = self.bootstrap.intervals([item.key[0] for item in items], list(measures.values()))
        bounds = (interval and {"low": interval[0], "high": interval[1]} for interval in intervals)
        values = {name: measure.value for name, measure in measures.items()}
        return values | {"intervals": dict(zip(measures, bounds, strict=True))}

    def _result(self, path: StrPath, references: References, marker: Marker, index: int) -> Result:
        items, marks = references.items, marker.marks[index]
        result = self._scores(items, marks.measures) | self.summary(references, marker)
        result["missing"] = sum(row is None for row in marker.runs[index])
        result["notes"] += marks.notes
        result["name"] = run_name(path)
        result["predictions"] = os.path.abspath(path)
        result["run"] = run = read_record(path)
        if run and run.get("digest") not in (None, file_digest(path)):
            result["notes"].append(f"{Path(path).name} has changed since predict wrote it.")
        result["by_kind"] = {
            kind: {"questions": len(rows)}
            | self._scores([items[row] for row in rows], {n: m.of(rows) for n, m in marks.measures.items()})
            for kind, rows in rows_by_kind(items).items()
        }
        result["rows"] = _rows(marker, index)
        wrong = (item for item, correct in zip(items, marks.correct, strict=True) if not correct)
        frames = {item.key[0]: item.frames for item in wrong}
        result["frames"] = {scene: list(map(asdict, shown)) for scene, shown in frames.items()}
        return result


def _scenes_of(predictions: StrPath) -> str:
    record = read_record(predictions)
    if record is None:
        if not Path(predictions).is_file():
            raise DriveLeoError(f"{predictions} is not a file; give the CSV that predict wrote.")
        raise DriveLeoError(f"Nothing says which scenes {predictions} answers; give --references.")
    return str(record["scenes"]["path"])


def run_name(predictions: StrPath) -> str:
    """The file's name, or its folder's where the name says nothing."""
    path = Path(os.path.abspath(predictions))
    return path.parent.name if path.stem == "predictions" else path.stem


def rows_by_kind(items: Sequence[Reference]) -> dict[str, list[int]]:
    """The commonest kind first."""
    rows = defaultdict(list)
    for row, item in enumerate(items):
        rows[item.kind].append(row)
    return dict(sorted(rows.items(), key=lambda entry: (-len(entry[1]), entry[0])))


def _rows(marker: Marker, index: int) -> list[dict[str, Any]]:
    marks = marker.marks[index]
    columns = dict(marks.columns)
    for name, measure in marks.measures.items():
        # BLEU, COCO's METEOR and balanced choice are not means over questions.
        if measure.statistics.shape[1] == 1:
            columns[name] = [
                None if np.isnan(value) else value for value in measure.statistics[:, 0].tolist()
            ]
    return [
        {
            "segment_id": item.key[0],
            "question_id": item.key[1],
            "kind": item.kind,
            "question": item.question,
            "references": list(item.answers),
            "answer": answer and answer.answer,
            "correct": marks.correct[row],
        }
        | {name: values[row] for name, values in columns.items()}
        for row, (item, answer) in enumerate(zip(marker.items, marker.runs[index], strict=True))
    ]


def score(
    predictions: StrPath,
    references: StrPath | None = None,
    metrics: str | Iterable[str] | None = None,
    *,
    judge: StrPath | Judge | None = None,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
    resamples: int = RESAMPLES,
    seed: int = 0,
    device: str = "auto",
    out: StrPath | None = None,
) -> Result:
    """Scores ×100 under their metrics' names, with `intervals`, `by_kind`, `rows` and what produced them.

    `references` is a scene file or LingoQA's table; by default, the scenes that `predict` was given.
    With no `metrics`, those that cannot be had are reported and left out. `out` keeps the result as JSON.
    """
    if out is not None:
        check_result_path(out)
    scoring = Scoring(metrics, judge, device, allow_missing, allow_duplicates, Bootstrap(resamples, seed))
    (result,) = scoring.results([predictions], references)
    if out is not None:
        write_result(out, result)
    return scoring.settle(result)
