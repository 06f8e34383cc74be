"""What a metric is, and the marking of one or more runs on the same questions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from drive_leo.endpoint import EndpointError
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.bootstrap import Array, Measure, mean_of, weighted_mean
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.judges.loading import load_judge
from drive_leo.predictions import Prediction
from drive_leo.progress import track
from drive_leo.storage.files import StrPath

NO_ROW = Prediction("", "", "", cut_short=True)
"""Stands for a missing answer, which is marked as reasoning that never ended is."""

Answers = Sequence[Prediction | None]
Shared = TypeVar("Shared")


def has_answer(row: Prediction) -> bool:
    return bool(row.answer) or not row.cut_short


class Unsuited(DriveLeoError):
    """The references are not of a metric's kind. That is a fault only if it was asked for by name."""


@dataclass(frozen=True)
class Metric:
    """Most metrics `mark` one answer, with None where they do not apply, and are the mean of that × `scale`.

    The others `measure` whole runs, and `combine` says how the questions' statistics make a score.
    `check` is given the questions and a run first: it raises if no score would be right, or gives notes.
    `weight` is a question's share of a mean, and `readable` whether an answer has the form that is marked.
    `beside` names what is given along with it. A `judged` one needs a judge, and a `graded` one a language
    model's grades. `source` identifies a user's function.
    """

    name: str
    label: str
    mark: Callable[[Reference, Prediction], float | None] | None = None
    measure: Callable[["Marker"], list[Measure]] | None = None
    combine: Callable[[Array, Array], Array] = weighted_mean
    check: Callable[[Sequence[Reference], Sequence[Prediction]], list[str]] | None = None
    weight: Callable[[Reference], float] | None = None
    readable: Callable[[Reference, Prediction], bool] | None = None
    scale: float = 100
    lower_is_better: bool = False
    by_default: bool = True
    beside: tuple[str, ...] = ()
    judged: bool = False
    graded: bool = False
    unsuited: str = "It applies to no question."
    source: Mapping[str, str] | None = None

    @property
    def marks_one_answer(self) -> bool:
        """Only such a metric can be a reward."""
        return self.mark is not None or (self.judged and not self.graded)

    def describe(self) -> dict[str, Any]:
        """What a result keeps, so that showing it needs neither the registry nor a user's code."""
        described = {"label": self.label, "lower_is_better": self.lower_is_better, "scale": self.scale}
        return described | ({"source": dict(self.source)} if self.source else {})


@dataclass
class Marks:
    """One run's metrics, a judge's verdicts if it gave any, and further values for the report."""

    measures: dict[str, Measure] = field(default_factory=dict)
    verdicts: list[bool | None] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def count_unreadable_replies(self, count: int) -> None:
        self.details["unreadable"] = self.details.get("unreadable", 0) + count


class Marker:
    """Marks runs on the same questions. `unavailable` says why for each metric that could not be had.

    `judge` is the judge that gave the verdicts, and `grader` the one that gave grades.
    """

    def __init__(
        self,
        items: Sequence[Reference],
        runs: Sequence[Answers],
        named_judge: StrPath | Judge | None = None,
        device: str = "auto",
    ) -> None:
        self.items, self.runs, self.named_judge, self._device = items, runs, named_judge, device
        self.marks = [Marks() for _ in runs]
        self.metrics: dict[str, Metric] = {}
        self.judge: Judge | None = None
        self.grader: Judge | None = None
        self.unavailable: dict[str, str] = {}
        self._shared: dict[object, Any] = {}
        self._endpoint_fault = ""

    @cached_property
    def loaded_judge(self) -> Judge | None:
        return load_judge(self.named_judge, self._device)

    def shared(self, make: Callable[["Marker"], Shared]) -> Shared:
        """Work that several metrics need, done once."""
        if make not in self._shared:
            self._shared[make] = make(self)
        made: Shared = self._shared[make]
        return made

    def mark(self, metric: Metric, *, named: bool = True) -> bool:
        """Whether the metric could be had, for any of the runs."""
        try:
            if metric.judged and self._endpoint_fault:
                raise EndpointError(self._endpoint_fault)
            measures = metric.measure(self) if metric.measure else self._means(metric)
            found = [measure.value is not None for measure in measures]
            if not (all(found) if named else any(found)):
                raise Unsuited(metric.unsuited)
        except FaultyFunction:
            raise
        except DriveLeoError as error:
            if isinstance(error, EndpointError):
                self._endpoint_fault = str(error)
            if named or not isinstance(error, Unsuited):
                self.unavailable[metric.name] = str(error)
            return False
        self.metrics[metric.name] = metric
        for marks, measure, has_value in zip(self.marks, measures, found, strict=True):
            if has_value:
                marks.measures[metric.name] = measure
        return True

    def _means(self, metric: Metric) -> list[Measure]:
        assert metric.mark is not None
        measures = []
        for marks, run in zip(self.marks, self.runs, strict=True):
            rows = [row or NO_ROW for row in run]
            marks.notes += metric.check(self.items, rows) if metric.check else []
            values = list(map(metric.mark, track(self.items, f"Marking {metric.name}", "answer"), rows))
            marked = [each for each in zip(self.items, rows, values, strict=True) if each[2] is not None]
            if metric.readable and marked:
                unread = sum(not metric.readable(item, row) for item, row, _ in marked)
                marks.details.setdefault("unreadable_answers", {})[metric.name] = unread
            measure = mean_of(values, metric.scale)
            if metric.weight and marked:
                weights = np.array(list(map(metric.weight, self.items)), dtype=np.float64)
                measure = Measure(np.column_stack([measure.statistics, weights]), weighted_mean)
            measures.append(measure)
        return measures


class FaultyFunction(DriveLeoError):
    """A user's metric raised, or gave no number. It stops the scoring."""
