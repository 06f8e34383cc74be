"""Score a predictions file: every metric with its interval, a breakdown by kind, and what produced it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation import cautions
from drive_leo.evaluation.answers.answer_files import AnswerFile, read_answer_files
from drive_leo.evaluation.answers.lining_up import line_up
from drive_leo.evaluation.answers.reference_files import read_references, references_of
from drive_leo.evaluation.answers.references import Reference, References
from drive_leo.evaluation.benchmarks.lingoqa import JUDGE
from drive_leo.evaluation.bootstrap import RESAMPLES, Bootstrap, Measure, weighted_mean
from drive_leo.evaluation.judges.chat import ChatJudge
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.judges.loading import is_language_model, is_no_judge, load_judge
from drive_leo.evaluation.marking import mark_all
from drive_leo.evaluation.metrics import geometry, number, verdicts
from drive_leo.evaluation.metrics.metric import Marker, Metric
from drive_leo.evaluation.metrics.registry import METRICS, Metrics, chosen_metrics, in_order
from drive_leo.evaluation.result_files import RESULT_FORMAT_VERSION, Result, is_older_result
from drive_leo.evaluation.results import Scores, judge_note, labelled_note
from drive_leo.predictions import versions
from drive_leo.progress import notify
from drive_leo.storage.files import StrPath, write_json
from drive_leo.storage.outputs import claim_file

FEW_SCENES = 30


class IncompleteScores(DriveLeoError):
    """A metric or judge that was asked for by name could not be had. `result` holds all the rest."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


class Marked(NamedTuple):
    """Files' answers, marked against the same references."""

    references: References
    files: list[AnswerFile]
    marker: Marker


@dataclass(frozen=True)
class Scoring:
    """The choices that `score`, `compare`, `report` and `evaluate` share."""

    metrics: Metrics = None
    judge: StrPath | Judge | None = None
    device: str = "auto"
    allow_missing: bool = False
    allow_duplicates: bool = False
    bootstrap: Bootstrap = Bootstrap()  # noqa: RUF009 (it is frozen)
    judge_prompt: StrPath | None = None
    answer_column: str | None = None
    reference_column: str | None = None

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

    def _metrics(self, items: Sequence[Reference]) -> list[Metric]:
        metrics = chosen_metrics(self.metrics)
        if self.metrics is not None:
            unjudged = self.names_a_judge and not any(metric.judged for metric in metrics)
            return [METRICS[JUDGE]] * unjudged + metrics
        # Where tags say which answers a benchmark grades, a verdict on every one would be paid for too.
        grades_instead = is_language_model(self.judge) and any(item.tags for item in items)
        return [m for m in metrics if m.name != JUDGE or not (grades_instead or is_no_judge(self.judge))]

    def mark(
        self, predictions: Sequence[StrPath], references: StrPath | None, beside: Sequence[StrPath] = ()
    ) -> Marked:
        """Each of `predictions` is a file of answers, a result or a folder of `evaluate`.

        Without `references`, those of the results that they will stand `beside` serve too.
        """
        files = read_answer_files(predictions, self.answer_column, self.reference_column)
        wanted = (
            read_references(references) if references else references_of([*files, *read_answer_files(beside)])
        )
        metrics = self._metrics(wanted.items)
        judge = self.judge if self.judge_prompt is None else self.ready().judge
        asked_of_judge = {
            metric.graded for metric in metrics if metric.judged and (self.metrics or metric.graded)
        }
        if isinstance(judge, ChatJudge) and judge.own_prompt and len(asked_of_judge) > 1:
            raise DriveLeoError(
                f"One --judge-prompt cannot ask for verdicts and grades; score {JUDGE} apart."
            )
        runs = [
            line_up(file, wanted, allow_missing=self.allow_missing, allow_duplicates=self.allow_duplicates)
            for file in files
        ]
        marker = Marker(wanted.items, runs, judge, self.device)
        mark_all(marker, metrics, {metric.name for metric in metrics if self.metrics is not None})
        for marks, run, file in zip(marker.marks, runs, files, strict=True):
            marks.details |= cautions.shortfalls(run)
            constant = cautions.one_answer_notes(wanted.items, run)
            marks.details["one_answer"] = bool(constant)
            marks.notes += [*constant, *cautions.notes_on(marks.details), *file.notes]
        return Marked(wanted, files, marker)

    def _judges(self, names: Sequence[str]) -> bool:
        """Whether the judge that was named is one that could have given any of these metrics."""
        metrics = (METRICS[name] for name in names if name in METRICS)
        return any(each.judged and (is_language_model(self.judge) or not each.graded) for each in metrics)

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

    def summary(self, marked: Marked) -> Result:
        """What every result says of its questions, metrics, verdicts and intervals."""
        references, _, marker = marked
        scenes = len({item.key[0] for item in references.items})
        judge, notes = marker.judge or marker.grader, []
        if judge and not judge.is_lingo_judge:
            notes += [judge_note(judge.describe()), *filter(None, [judge.warning])]
        if labelled := sum(item.source == "model" for item in references.items):
            notes.append(labelled_note(labelled))
        if references.unscored:
            notes.append(f"Questions with no reference, which are not scored: {len(references.unscored):,}.")
        notes += cautions.coverage_notes(marker)
        if "number_error" in marker.metrics:
            notes += number.notes_on_units(marker)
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
            "verdicts": verdicts.deciding(marker),
            "metrics": {name: marker.metrics[name].describe() for name in in_order(marker.metrics)},
            "references": {"path": references.path, "fingerprint": references.fingerprint}
            | _where_set({"held": references.held}),
            "bootstrap": asdict(self.bootstrap),
            "versions": versions(),
            "unavailable": marker.unavailable,
            "notes": notes,
        }

    def results(
        self, predictions: Sequence[StrPath], references: StrPath | None, beside: Sequence[StrPath] = ()
    ) -> list[Result]:
        """A result for each file, not yet settled."""
        marked = self.mark(predictions, references, beside)
        return [self._result(marked, index) for index in range(len(predictions))]

    def _scores(self, items: Sequence[Reference], measures: dict[str, Measure]) -> Result:
        measures = {name: measure for name, measure in measures.items() if measure.value is not None}
        intervals = self.bootstrap.intervals([item.key[0] for item in items], list(measures.values()))
        bounds = (interval and {"low": interval[0], "high": interval[1]} for interval in intervals)
        values = {name: measure.value for name, measure in measures.items()}
        return values | {"intervals": dict(zip(measures, bounds, strict=True))}

    def _result(self, marked: Marked, index: int) -> Result:
        items, marks = marked.references.items, marked.marker.marks[index]
        measures = {name: marks.measures[name] for name in in_order(marks.measures)}
        scores, kinds = self._scores(items, measures), rows_by_kind(items)
        result = scores | self.summary(marked) | described_run(marked, index)
        result["name"] = marked.files[index].name
        result["notes"] += marks.notes
        result["by_kind"] = {
            kind: {"questions": len(rows)}
            | (
                self._scores([items[r] for r in rows], {n: m.of(rows) for n, m in measures.items()})
                if len(kinds) > 1
                else scores
            )
            for kind, rows in kinds.items()
        }
        result["rows"] = rows = _rows(marked.marker, index)
        drawn = {
            item.key[0]: item.frames
            for item, row in zip(items, rows, strict=True)
            if not row["correct"] or geometry.is_geometric(item.question, item.answers)
        }
        result["frames"] = {
            scene: [{"path": each.path, "time": each.time, "camera": each.camera} for each in shown]
            for scene, shown in drawn.items()
        }
        # What a paired interval needs later, for the metrics that the rows cannot give.
        result["statistics"] = {
            name: [" ".join(f"{x:.12g}" for x in row) for row in measure.statistics.tolist()]
            for name, measure in measures.items()
            if measure.statistics.shape[1] > 1
        }
        return Scores(result)


def described_run(marked: Marked, index: int) -> dict[str, Any]:
    """Where a run's answers came from, and its counts. Only predict's files tell all that was cut short."""
    file, details = marked.files[index], marked.marker.marks[index].details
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
    columns, correct = dict(marks.columns), verdicts.correct(marker, index)
    for name, measure in marks.measures.items():
        if measure.combine is weighted_mean:
            columns[name] = [
                None if math.isnan(value) else value for value in measure.statistics[:, 0].tolist()
            ]
    return [
        {
            "segment_id": item.key[0],
            "question_id": item.key[1],
            "kind": item.kind,
            "question": item.question,
            "references": list(item.answers),
            "answer": answer and answer.answer,
            "correct": correct[row],
        }
        | _where_set(
            {
                "written": answer and answer.written,
                "cut_short": answer and answer.cut_short,
                "tags": list(item.tags),
                "source": item.source,
                "state": item.state and dict(item.state),
                "picture": item.picture,
            }
        )
        | {name: values[row] for name, values in columns.items()}
        for row, (item, answer) in enumerate(zip(marker.items, marker.runs[index], strict=True))
    ]


@typed_call
def score(
    predictions: StrPath,
    references: StrPath | None = None,
    metrics: Metrics = None,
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
    reference_column: str | None = None,
    overwrite: bool = False,
) -> Result:
    """Scores under their metrics' names, with `intervals`, `by_kind`, `rows` and what produced them.

    `predictions` is any tool's file of answers, a result or a folder of `evaluate`. `references` is a scene
    file, a table or a benchmark's own file; by default, the scenes that `predict` was given, or else those
    that stand beside the answers. `metrics` are names or functions; without them, those that cannot be had
    are reported and left out. `judge` is a hub name, a folder, "openai:NAME", "none" or a loaded judge.
    `out` keeps the result as JSON.
    """
    scoring = Scoring(
        None if metrics is None else chosen_metrics(metrics),
        judge,
        device,
        allow_missing,
        allow_duplicates,
        Bootstrap(resamples, seed),
        judge_prompt,
        answer_column,
        reference_column,
    )
    if out is not None and Path(out).suffix.lower() != ".json":
        raise DriveLeoError(f"--out {out} must be a .json file; give another name.")
    inputs = [predictions, *filter(None, [references])]
    overwrite = overwrite or (out is not None and is_older_result(Path(out), predictions))
    with (
        nullcontext()
        if out is None
        else claim_file(out, "score", inputs=inputs, overwrite=overwrite) as staged
    ):
        (result,) = scoring.results([predictions], references)
        if staged:
            write_json(staged, result)
    return scoring.settle(result)
