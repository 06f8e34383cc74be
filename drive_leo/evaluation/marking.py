"""Marking answers that are in memory: for `score`, for choosing a checkpoint, and as rewards."""

from collections.abc import Collection, Mapping, Sequence

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import graded
from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.metrics.geometry import is_geometric
from drive_leo.evaluation.metrics.metric import Marker, Metric
from drive_leo.evaluation.metrics.registry import BUILT_IN, PROBES
from drive_leo.predictions import Key, Prediction
from drive_leo.storage.files import StrPath


def mark_all(marker: Marker, metrics: Sequence[Metric], named: Collection[str]) -> None:
    """The metrics, what goes beside them, and the probes. Those not `named` need not suit the references."""
    for metric in metrics:
        marker.mark(metric, named=metric.name in named)
    # What goes beside a metric that needs a judge or Java may well need neither.
    applied = [each for each in metrics if each.name in marker.metrics or each.judged]
    further = dict.fromkeys([*(name for metric in applied for name in metric.beside), *PROBES])
    for name in further:
        if all(name != metric.name for metric in metrics):
            marker.mark(BUILT_IN[name], named=False)


def score_answers(
    metric: Metric,
    references: Sequence[Reference],
    written: Mapping[Key, str],
    judge: StrPath | Judge | None = None,
    device: str = "auto",
) -> float:
    """What `score` gives for one metric. A question that `written` lacks counts as wrong."""
    items = [item for item in references if item.answers]
    run = [
        graded(Prediction(*item.key, written[item.key])) if item.key in written else None for item in items
    ]
    marker = Marker(items, [run], judge, device)
    if not marker.mark(metric):
        raise DriveLeoError(marker.unavailable[metric.name])
    return marker.marks[0].measures[metric.name].value or 0.0


def mark_answers(
    metric: Metric, answers: Sequence[tuple[Reference, str]], judge: Judge | None = None
) -> list[float | None]:
    """Each written answer's own mark, unscaled. None means that the metric does not apply to its question."""
    if not metric.marks_one_answer:
        raise DriveLeoError(f"{metric.name} scores a whole set of answers, and cannot mark one.")
    if metric.mark is not None:
        marks = (metric.mark(item, graded(Prediction(*item.key, text))) for item, text in answers)
        return [None if mark is None else float(mark) for mark in marks]
    if judge is None:
        raise DriveLeoError(f"{metric.name} needs a judge; name one.")
    cases = {
        place: (item.question, item.answers, text)
        for place, (item, text) in enumerate(answers)
        if item.answers and not is_geometric(item.question, item.answers)
    }
    verdicts = judge.verdicts(list(cases.values()), in_passing=True)
    right = {place: float(verdict.correct) for place, verdict in zip(cases, verdicts, strict=True)}
    return list(map(right.get, range(len(answers))))
