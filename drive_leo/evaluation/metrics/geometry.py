"""`box` and `l2`: boxes by their overlap, and paths by the distance between their waypoints."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from statistics import fmean, median
from typing import Any, NamedTuple

from drive_leo.boxes import Box
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.references import Reference, named_question
from drive_leo.evaluation.answers.shapes import (
    Corners,
    Point,
    is_inverted,
    read_boxes,
    read_path,
    reference_boxes,
    reference_path,
    seconds_apart,
)
from drive_leo.evaluation.metrics.metric import Metric
from drive_leo.predictions import Prediction

IOU_NEEDED = 0.5
HORIZONS = (1, 2, 3)
BASELINE = "l2_constant_velocity"
_STRAY_SHARE = 0.02
_FEWEST_TO_SCALE, _GAIN_BY_SCALE = 3, 0.4


class Wanted(NamedTuple):
    """What each of a question's references holds, of those that hold paths or boxes."""

    paths: tuple[list[Point], ...]
    boxes: tuple[list[Box], ...]


@lru_cache(maxsize=1 << 17)
def wanted(question: str, references: tuple[str, ...]) -> Wanted:
    boxes = tuple(found for text in references if (found := reference_boxes(question, text)))
    return Wanted(() if boxes else tuple(filter(None, map(reference_path, references))), boxes)


def is_geometric(question: str, references: tuple[str, ...]) -> bool:
    """Such a question is left out of the metrics that read words."""
    return any(wanted(question, references))


def iou(a: Corners, b: Corners) -> float:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0
    return width * height / (sum((c[2] - c[0]) * (c[3] - c[1]) for c in (a, b)) - width * height)


def frame_of(box: Box, last: int) -> int:
    return last if box.frame is None else box.frame


def _matched(truth: Sequence[Box], said: Sequence[Box], last_frame: int) -> list[float]:
    """An IoU for each box, paired best first. One that is left over, on either side, has 0."""
    pairs = [
        (iou(a.corners, b.corners), i, j)
        for i, a in enumerate(truth)
        for j, b in enumerate(said)
        if frame_of(a, last_frame) == frame_of(b, last_frame)
    ]
    found: dict[int, float] = {}
    used = set()
    for value, i, j in sorted(pairs, reverse=True):
        if i not in found and j not in used:
            found[i] = value
            used.add(j)
    return [*found.values(), *[0] * (max(len(truth), len(said)) - len(found))]


def overlaps(question: str, references: tuple[str, ...], answer: str, frames: int = 0) -> list[float]:
    """Against the reference that the answer fits best; none if no reference is of boxes."""
    truths = wanted(question, references).boxes
    return max((_matched(truth, read_boxes(answer), frames - 1) for truth in truths), key=fmean, default=[])


def found_share(ious: Sequence[float]) -> float:
    # An IoU of just a half may be computed a little below it.
    return fmean(value >= IOU_NEEDED - 1e-9 for value in ious)


def _of_boxes(summary: Callable[[Sequence[float]], float], item: Reference, row: Prediction) -> float | None:
    if not wanted(item.question, item.answers).boxes:
        return None
    return summary(overlaps(item.question, item.answers, row.answer, len(item.frames)))


def _check_boxes(items: Sequence[Reference], rows: Sequence[Prediction]) -> list[str]:
    """Refuse references that are no corners, and say so if the answers fit on another scale."""
    truths = [wanted(item.question, item.answers).boxes for item in items]
    if not any(truths):
        return []
    inverted = [
        i for i, own in zip(items, truths, strict=True) if not own and any(map(is_inverted, i.answers))
    ]
    if len(inverted) > _STRAY_SHARE * sum(map(bool, truths)):
        raise DriveLeoError(
            f"The box of {named_question(inverted[0])} is not [left, top, right, bottom]; if the references "
            "give widths and heights, write them as corners."
        )
    pairs = [
        (own[0][0].corners, said[0].corners)
        for own, row in zip(truths, rows, strict=True)
        if own and (said := read_boxes(row.answer)) and min(said[0].corners[2:]) > 0
    ]
    if len(pairs) < _FEWEST_TO_SCALE:
        return []
    across, down = (median(truth[edge] / said[edge] for truth, said in pairs) for edge in (2, 3))
    scaled = [iou(t, (s[0] * across, s[1] * down, s[2] * across, s[3] * down)) for t, s in pairs]
    gain = found_share(scaled) - found_share([iou(*pair) for pair in pairs])
    note = (
        f"The answers' boxes seem to be on another scale than the references': times {across:.3g} across and "
        f"{down:.3g} down, {found_share(scaled):.0%} would be found. Convert them, and score again."
    )
    return [note] * (gain > _GAIN_BY_SCALE)


class Plan(NamedTuple):
    """`said` stands still if the answer was not `readable`. `step` is the seconds between waypoints."""

    truth: list[Point]
    said: list[Point]
    readable: bool
    step: float

    @property
    def errors(self) -> list[float]:
        return list(map(math.dist, self.truth, self.said))

    def at_constant_velocity(self, speed: float) -> "Plan":
        return self._replace(said=[(speed * self.step * n, 0) for n in range(1, len(self.truth) + 1)])


@lru_cache(maxsize=1 << 17)
def plan(question: str, references: tuple[str, ...], answer: str) -> Plan | None:
    """The answer's path beside the nearest reference's."""
    plans = []
    for truth in wanted(question, references).paths:
        said = read_path(answer, len(truth))
        readable = len(said) == len(truth)
        step = seconds_apart(question, references[0])
        plans.append(Plan(truth, said if readable else [(0, 0)] * len(truth), readable, step))
    return min(plans, key=lambda each: fmean(each.errors), default=None)


def _of_plan(summary: Callable[[Plan], float | None], item: Reference, row: Prediction) -> float | None:
    found = (
        plan(item.question, item.answers, row.answer) if wanted(item.question, item.answers).paths else None
    )
    return found and summary(found)


def _until(seconds: int, summary: Callable[[list[float]], float], found: Plan) -> float | None:
    count = round(seconds / found.step)
    reached = 0 < count <= len(found.truth) and math.isclose(count * found.step, seconds, rel_tol=0.01)
    return summary(found.errors[:count]) if reached else None


def speed_in(state: Mapping[str, Any] | None) -> float | None:
    speed = (state or {}).get("speed_mps")
    return float(speed) if isinstance(speed, int | float) else None


def _baseline(item: Reference, _: Prediction) -> float | None:
    paths, speed = wanted(item.question, item.answers).paths, speed_in(item.state)
    if speed is None or not paths:
        return None
    step = seconds_apart(item.question, item.answers[0])
    return min(fmean(Plan(path, [], True, step).at_constant_velocity(speed).errors) for path in paths)


def _mean_error(item: Reference, row: Prediction) -> float | None:
    return _of_plan(lambda found: fmean(found.errors), item, row)


def _against_baseline(item: Reference, row: Prediction) -> float | None:
    baseline = _baseline(item, row)
    return None if baseline is None else (_mean_error(item, row) or 0) - baseline


_box = partial(
    Metric,
    weight=lambda item: len(next(iter(wanted(item.question, item.answers).boxes), ())),
    unsuited="No reference holds a box, as [left, top, right, bottom].",
)
_metres = partial(Metric, scale=1, lower_is_better=True, by_default=False)
_part = partial(_metres, unsuited="No reference is a path that long.")
_with_speed = partial(_metres, unsuited="No path's scene has a speed_mps in its state.")
_L2_PARTS = (
    _with_speed(BASELINE, "L2 of constant velocity (m)", _baseline),
    _with_speed("l2_minus_constant_velocity", "L2 minus constant velocity's (m)", _against_baseline),
    *(
        _part(f"l2_at_{n}s", f"L2 at {n} s (UniAD)", partial(_of_plan, partial(_until, n, lambda e: e[-1])))
        for n in HORIZONS
    ),
    *(
        _part(f"l2_up_to_{n}s", f"L2 up to {n} s (ST-P3, VAD)", partial(_of_plan, partial(_until, n, fmean)))
        for n in HORIZONS
    ),
    _part("l2_final", "L2 of the final point", partial(_of_plan, lambda found: found.errors[-1])),
)
METRICS = (
    _box(
        "box",
        f"Boxes at IoU {IOU_NEEDED}",
        partial(_of_boxes, found_share),
        readable=lambda _, row: bool(read_boxes(row.answer)),
        check=_check_boxes,
        beside=("box_iou",),
    ),
    _box("box_iou", "Mean IoU", partial(_of_boxes, fmean), by_default=False),
    _metres(
        "l2",
        "L2 (m)",
        _mean_error,
        readable=lambda item, row: bool(_of_plan(lambda found: found.readable, item, row)),
        by_default=True,
        beside=tuple(part.name for part in _L2_PARTS),
        unsuited="No reference is a path of three or more waypoints.",
    ),
    *_L2_PARTS,
)
