"""Score a predictions file: every metric with its interval, a breakdown by kind, and what produced it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import read_answers
from drive_leo.evaluation.answers.references import Reference, References, line_up, read_references
from drive_leo.evaluation.bootstrap import RESAMPLES, Bootstrap, Measure
from drive_leo.evaluation.judges.chat import ChatJudge
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.judges.loading import is_language_model, is_no_judge, load_judge
from drive_leo.evaluation.metrics.registry import (
    COMBINED,
    DRIVELM,
    GRADED,
    JUDGE,
    JUDGED,
    Marker,
    chosen_metrics,
)
from drive_leo.evaluation.metrics.rules import CHOICE_RULE
from drive_leo.evaluation.result_files import RESULT_FORMAT_VERSION, Result, check_result_path
from drive_leo.evaluation.results import Scores, judge_note, labelled_note
from drive_leo.predictions import versions
from drive_leo.progress import notify
from drive_leo.storage.files import StrPath, write_json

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
    judge_prompt: StrPath | None = None
    answer_column: str | None = None

    @property
    def names_a_judge(self) -> bool:
        return self.judge_prompt is not None or not (self.judge is None or is_no_judge(self.judge))

    def ready(self) -> "Scoring":
        """The same choices, checked and with the judge that was named loaded, before hours of answering."""
        metrics = None if self.metrics is None else chosen_metrics(self.metrics)
        if not self.names_a_judge:
            return replace(self, metrics=metrics)
        judge = load_judge(self.judge, self.device, self.judge_prompt)
        return replace(self, metrics=metrics, judge=judge, judge_prompt=None)

    def _names(self, items: Sequence[Reference]) -> list[str]:
        names = set(chosen_metrics(self.metrics))
        if self.metrics is None:
            if not any(item.tags for item in items):
                names -= DRIVELM.keys()
            elif is_language_model(self.judge):
                # There it grades what the challenge grades. A verdict on every answer would be paid for too.
                names.discard(JUDGE)
            if is_no_judge(self.judge):
                names.discard(JUDGE)
        elif self.names_a_judge and names.isdisjoint(JUDGED):
            names.add(JUDGE)
        if names & {"drivelm_match", "drivelm_final"}:
            names.add("drivelm_f1")
        return chosen_metrics(names)

    def mark(self, predictions: Sequence[StrPath], references: StrPath | None) -> tuple[References, Marker]:
        """Each of `predictions` is a predictions file, a result or a folder of `evaluate`."""
        files = [read_answers(path, self.answer_column) for path in predictions]
        wanted = read_references(references or files[0].references())
        names = self._names(wanted.items)
        judge = self.judge if self.judge_prompt is None else self.ready().judge
        if isinstance(judge, ChatJudge) and judge.own_prompt and JUDGE in names and set(GRADED) & set(names):
            raise DriveLeoError(
                f"One --judge-prompt cannot ask for verdicts and DriveLM's grades; score {JUDGE} apart."
            )
        runs = [
            line_up(file, wanted, allow_missing=self.allow_missing, allow_duplicates=self.allow_duplicates)
            for file in files
        ]
        marker = Marker(wanted.items, runs)
        marker.files = files
        marker.mark(names, judge, self.device)
        for marks, file in zip(marker.marks, files, strict=True):
            marks.notes += file.notes
        if self.metrics is None:
            # That the data has no recurring closed questions is no fault to report.
            marker.unavailable.pop("balanced_choice", None)
        return wanted, marker

    def _judges(self, names: Iterable[str]) -> bool:
        """Whether the judge that was named is one that could have given any of these metrics."""
        return not set(names).isdisjoint(JUDGED if is_language_model(self.judge) else [JUDGE])

    def settle(self, result: Result) -> Result:
        """Say what could not be scored, and fail if any of it was asked for by name."""
        reasons = defaultdict(list)
        for name, reason in result["unavailable"].items():
            reasons[reason].append(name)
        failures = []
        for reason, names in reasons.items():
            line = f"Not scored: {', '.join(names)}. {reason}"
            if self.metrics is not None or (self.names_a_judge and self._judges(names)):
                failures.append(line)
            else:
                notify(line)
        if failures:
            raise IncompleteScores(" ".join(failures), result)
        return result

    def summary(self, references: References, marker: Marker) -> Result:
        """What every result says of its questions, verdicts and intervals."""
        scenes = len({item.key[0] for item in references.items})
        judge, notes = marker.judge or marker.grader, []
        if judge and not judge.is_lingo_judge:
            notes += [judge_note(judge.describe()), *filter(None, [judge.warning])]
        if labelled := sum(item.source == "model" for item in references.items):
            notes.append(labelled_note(labelled))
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
            "judge": judge and judge.describe(),
            "model_labelled": labelled,
            "verdicts": marker.judge.label if marker.judge else f"the choice rule ({CHOICE_RULE})",
            "references": {"path": references.path, "fingerprint": references.fingerprint},
            "bootstrap": asdict(self.bootstrap),
            "versions": versions(),
            "unavailable": marker.unavailable,
            "notes": notes,
        }

    def results(self, predictions: Sequence[StrPath], references: StrPath | None) -> list[Result]:
        """A result for each file, not yet settled."""
        wanted, marker = self.mark(predictions, references)
        return [self._result(wanted, marker, index) for index in range(len(predictions))]

    def _scores(self, items: Sequence[Reference], measures: dict[str, Measure]) -> Result:
        measures = {name: measure for name, measure in measures.items() if measure.value is not None}
        intervals = self.bootstrap.intervals([item.key[0] for item in items], list(measures.values()))
        bounds = (interval and {"low": interval[0], "high": interval[1]} for interval in intervals)
        values = {name: measure.value for name, measure in measures.items()}
        return values | {"intervals": dict(zip(measures, bounds, strict=True))}

    def _result(self, references: References, marker: Marker, index: int) -> Result:
        items, marks = references.items, marker.marks[index]
        result = self._scores(items, marks.measures) | self.summary(references, marker)
        result |= described_run(marker, index) | {"name": marker.files[index].name}
        result["notes"] += marks.notes
        result["by_kind"] = {
            kind: {"questions": len(rows)}
            | self._scores([items[row] for row in rows], {n: m.of(rows) for n, m in marks.measures.items()})
            for kind, rows in rows_by_kind(items).items()
        }
        result["rows"] = _rows(marker, index)
        wrong = (item for item, correct in zip(items, marks.correct, strict=True) if not correct)
        frames = {item.key[0]: item.frames for item in wrong}
        result["frames"] = {scene: list(map(asdict, shown)) for scene, shown in frames.items()}
        # What a paired interval needs later, for the metrics that the rows cannot give.
        result["statistics"] = {
            name: [" ".join(f"{x:.12g}" for x in row) for row in measure.statistics.tolist()]
            for name, measure in marks.measures.items()
            if name in COMBINED
        }
        return Scores(result)


def described_run(marker: Marker, index: int) -> dict[str, Any]:
    """Where a run's answers came from, and its counts. Only predict's own files tell what was cut short."""
    file, details = marker.files[index], marker.marks[index].details
    record = file.record and {key: value for key, value in file.record.items() if key != "questions"}
    unknown = {} if record or details["cut_short"] else {"cut_short": None}
    return details | unknown | {"predictions": file.path, "run": record}


def rows_by_kind(items: Sequence[Reference]) -> dict[str, list[int]]:
    """The commonest kind first."""
    rows = defaultdict(list)
    for row, item in enumerate(items):
        rows[item.kind].append(row)
    return dict(sorted(rows.items(), key=lambda entry: (-len(entry[1]), entry[0])))


def _where_set(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _rows(marker: Marker, index: int) -> list[dict[str, Any]]:
    marks = marker.marks[index]
    columns = dict(marks.columns)
    for name, measure in marks.measures.items():
        if name not in COMBINED:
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
        | _where_set(
            {"cut_short": answer and answer.cut_short, "tags": list(item.tags), "source": item.source}
        )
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
    judge_prompt: StrPath | None = None,
    answer_column: str | None = None,
) -> Result:
    """Scores ×100 under their metrics' names, with `intervals`, `by_kind`, `rows` and what produced them.

    `predictions` is a table of answers, a result or a folder of `evaluate`. `references` is a scene file,
    LingoQA's table or DriveLM's file; by default, the scenes that `predict` was given.
    `judge` is a hub name, a folder, "openai:NAME", "none" or a loaded judge.
    With no `metrics`, those that cannot be had are reported and left out. `out` keeps the result as JSON.
    """
    if out is not None:
        check_result_path(out)
    bootstrap = Bootstrap(resamples, seed)
    scoring = Scoring(
        metrics, judge, device, allow_missing, allow_duplicates, bootstrap, judge_prompt, answer_column
    )
    (result,) = scoring.results([predictions], references)
    if out is not None:
        write_json(out, result)
    return scoring.settle(result)
