"""Every metric by its name, and the user's own by its file or as a function."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from drive_leo.errors import DriveLeoError, did_you_mean
from drive_leo.evaluation.benchmarks import drivelm, lingoqa
from drive_leo.evaluation.metrics import captions, geometry, number, probes, verdicts
from drive_leo.evaluation.metrics.metric import Metric
from drive_leo.evaluation.metrics.own import Function, file_metric, function_metric

METRICS = {
    metric.name: metric
    for module in (lingoqa, verdicts, number, geometry, captions, drivelm)
    for metric in module.METRICS
}
PROBES = {metric.name: metric for metric in probes.METRICS}
"""Given wherever `predict` has measured what they need."""

BUILT_IN = METRICS | PROBES
PARTS = {name for metric in METRICS.values() for name in metric.beside if not METRICS[name].by_default}
"""Given beside another metric, unless they are asked for alone."""

# A score stands under its metric's name, beside these keys of a result and of its rows.
_TAKEN = (
    "answer bootstrap by_kind correct cut_short drivelm empty flipped frames intervals judge kind metrics "
    "judge_probability missing model_labelled name notes one_answer picture predictions question question_id "
    "questions references refused rows run runs scenes segment_id source state statistics tags unavailable "
    "unended unreadable unreadable_answers verdicts version versions written"
)
_FILE = re.compile(r"(.+\.py)(?::(.*))?", re.IGNORECASE)
_TOLERANCE = re.compile(r"number:(\d+\.?\d*|\.\d+) ?(%?)")

MetricLike = str | Function | Metric
Metrics = MetricLike | Iterable[MetricLike] | None


def _named(typed: str) -> Metric:
    if file := _FILE.fullmatch(typed):
        return file_metric(file[1], file[2] or "")
    name = typed.lower().replace("-", "_")
    if name.startswith("number:"):
        found = _TOLERANCE.fullmatch(name)
        if not found or (not found[2] and float(found[1]) > 1):
            raise DriveLeoError(f"{typed!r} has no tolerance; write it as number:5%.")
        return number.number_within(float(found[1]) / (100 if found[2] else 1))
    if name not in BUILT_IN:
        whole = [key for key in METRICS if key not in PARTS]
        raise DriveLeoError(
            f"There is no metric named {name!r}{did_you_mean(name, BUILT_IN)} "
            f"The metrics are {', '.join(whole)}, and your own as FILE.py:FUNCTION."
        )
    return BUILT_IN[name]


def find_metric(wanted: MetricLike) -> Metric:
    """From its name, "number:5%", "mine.py:function" or a function. Pass only what the user has named."""
    if isinstance(wanted, Metric):
        return wanted
    if not (isinstance(wanted, str | os.PathLike) or callable(wanted)):
        raise DriveLeoError(f"A metric is a name or a function, not {repr(wanted)[:60]}.")
    metric = function_metric(wanted) if callable(wanted) else _named(str(wanted).strip())
    if metric.source and metric.name in (*BUILT_IN, *_TAKEN.split()):
        return replace(metric, name=f"own_{metric.name}", label=f"own_{metric.name}")
    return metric


def chosen_metrics(metrics: Metrics) -> list[Metric]:
    """From a list, or from text with commas, in the registry's order; for None, the defaults."""
    if metrics is None:
        return [metric for metric in METRICS.values() if metric.by_default]
    if isinstance(metrics, str):
        metrics = metrics.split(",")
    listed = list(metrics) if isinstance(metrics, Iterable) else [metrics]
    chosen: dict[str, Metric] = {}
    typed = [each for place, each in enumerate(listed) if each not in listed[:place] and str(each).strip()]
    for metric in map(find_metric, typed or [""]):
        if metric.name in chosen and metric.source:
            name = f"{metric.name}_{len(chosen) + 1}"
            metric = replace(metric, name=name, label=name)
        if chosen.setdefault(metric.name, metric).label != metric.label:
            raise DriveLeoError(f"{metric.name} is asked for in two ways; score with one at a time.")
    return [chosen[name] for name in in_order(chosen)]


def in_order(names: Iterable[str]) -> list[str]:
    """As tables show them: ours, then the user's own, then the probes."""
    given = dict.fromkeys(names)
    own = [name for name in given if name not in BUILT_IN]
    return [name for name in (*METRICS, *own, *PROBES) if name in given]
