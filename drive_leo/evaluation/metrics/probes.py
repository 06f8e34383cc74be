"""CRA, CRA+ and Visual Contribution, from what `predict` kept beside the answers."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from drive_leo.evaluation.bootstrap import Measure, mean_of
from drive_leo.evaluation.metrics.metric import Marker, Marks, Metric
from drive_leo.evaluation.metrics.verdicts import is_right


def _note_absent(marks: Marks, label: str, absent: int, of: int) -> None:
    if 0 < absent < of:
        marks.notes.append(f"Questions on which {label} was not measured: {absent:,}.")


def _held(marker: Marker) -> list[list[list[bool]]]:
    """For each run and question, its verdict in each ordering."""
    held = []
    for marks, run in zip(marker.marks, marker.runs, strict=True):
        pairs = [(item, row) for item, row in zip(marker.items, run, strict=True) if row and row.reordered]
        cases = [(item.question, item.answers, text) for item, row in pairs for text in row.reordered]
        if cases and marker.judge:
            verdicts = marker.judge.verdicts(cases)
            marks.count_unreadable_replies(sum(verdict.unreadable for verdict in verdicts))
            hits = iter([verdict.correct for verdict in verdicts])
        else:
            hits = iter([is_right(*case) for case in cases])
        held.append([[next(hits) for _ in row.reordered] if row else [False] * bool(cases) for row in run])
        _note_absent(marks, "CRA", held[-1].count([]), len(run))
    return held


def _over_orderings(summary: Callable[[Sequence[bool]], float], marker: Marker) -> list[Measure]:
    return [mean_of([summary(hits) if hits else None for hits in run]) for run in marker.shared(_held)]


def _visual_contribution(marker: Marker) -> list[Measure]:
    runs = [[row.visual_contribution if row else None for row in run] for run in marker.runs]
    for marks, values in zip(marker.marks, runs, strict=True):
        _note_absent(marks, "Visual Contribution (nats)", values.count(None), len(values))
    return [mean_of(values, scale=1) for values in runs]


_UNMEASURED = "It was not measured; run predict with {}."
_cra = partial(Metric, unsuited=_UNMEASURED.format("--latin-square"))
METRICS = (
    _cra("cra", "CRA", measure=partial(_over_orderings, fmean)),
    _cra("cra_plus", "CRA+", measure=partial(_over_orderings, all)),
    Metric(
        "visual_contribution",
        "Visual Contribution (nats)",
        measure=_visual_contribution,
        scale=1,
        unsuited=_UNMEASURED.format("--visual-contribution"),
    ),
)
