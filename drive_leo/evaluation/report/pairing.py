"""Which of a report's results are set against which, and their paired differences, from stored rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from drive_leo.errors import DriveLeoError, did_you_mean
from drive_leo.evaluation.bootstrap import Bootstrap, Interval, Measure, difference, mean_of
from drive_leo.evaluation.metrics.registry import BUILT_IN
from drive_leo.evaluation.result_files import Result
from drive_leo.predictions import Key


def control_of(result: Result) -> str:
    return (result["run"] and result["run"]["method"]["control"]) or ""


def _model_of(result: Result) -> Any:
    return result["run"] and [result["run"]["model"].get(key) for key in ("model", "weights", "prompt")]


def pairs(results: Sequence[Result], baseline: str | None = None) -> list[tuple[Result, Result]]:
    """Each result after the one that it is set against: a control's own model, or else the baseline.

    Results on different questions make no pair.
    """
    names = [result["name"] for result in results]
    if baseline is not None and baseline not in names:
        raise DriveLeoError(
            f"--baseline {baseline!r} is none of {', '.join(map(repr, names))}{did_you_mean(baseline, names)}"
        )
    first = results[0 if baseline is None else names.index(baseline)]
    found = []
    for result in results:
        own = (
            r
            for r in results
            if control_of(result) and not control_of(r) and _model_of(r) == _model_of(result)
        )
        other = next(own, first)
        if result is not first and result["references"]["fingerprint"] == other["references"]["fingerprint"]:
            found.append((other, result))
    return found


def _keys(result: Result) -> list[Key]:
    return [(row["segment_id"], row["question_id"]) for row in result["rows"]]


def by_question(result: Result, name: str, order: Result) -> Measure | None:
    """A metric, or `correct`, with its questions as `order` has them. Older results keep only the means."""
    if lines := result["statistics"].get(name):
        measure = Measure(
            np.array([line.split() for line in lines], dtype=np.float64), BUILT_IN[name].combine
        )
    elif name in result["rows"][0]:
        measure = mean_of([row[name] for row in result["rows"]], scale=100 if name == "correct" else 1)
    else:
        return None
    place = {key: row for row, key in enumerate(_keys(result))}
    return measure.of([place[key] for key in _keys(order)])


def paired_intervals(a: Result, b: Result, names: Sequence[str]) -> dict[str, Interval]:
    """Of B − A, as `compare` gives them."""
    measures = {name: (by_question(a, name, a), by_question(b, name, a)) for name in names}
    metrics = {
        name: difference(first, second) for name, (first, second) in measures.items() if first and second
    }
    intervals = Bootstrap(**b["bootstrap"]).intervals(
        [scene for scene, _ in _keys(a)], list(metrics.values())
    )
    return dict.fromkeys(names) | dict(zip(metrics, intervals, strict=True))
