"""The page's pictures: frames, paths seen from above, and boxes on their frames."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from drive_leo.boxes import Box
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.shapes import Point, read_boxes
from drive_leo.evaluation.metrics import geometry
from drive_leo.evaluation.result_files import Result
from drive_leo.media.images import read_image

DRAWN = 12
_THUMBNAIL = (400, 300)
_MAP_SIZE = 220
_NARROWEST_MAP = 6
_GRID_STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)

Drawing = dict[str, Any]
Rows = list[tuple[int, Mapping[str, Any]]]
"""One question's row in each result, after the result's place."""


def thumbnail(path: str) -> Drawing:
    """Its `data` as a small JPEG and its full `size`, or else an `error`."""
    try:
        image = read_image(path)
    except DriveLeoError as error:
        return {"error": str(error)}
    size, encoded = image.size, io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(encoded, "JPEG", quality=70)
    return {"data": base64.b64encode(encoded.getvalue()).decode(), "size": size}


def _case(row: Mapping[str, Any]) -> tuple[str, tuple[str, ...], str]:
    return row["question"], tuple(row["references"]), row["answer"] or ""


def _path(rows: Rows) -> Drawing:
    """Forward is up and left is left, at one scale. The view holds the truth, and lets a wild path leave."""
    plans = [(run, plan) for run, row in rows if (plan := geometry.plan(*_case(row)))]
    truth, speed = plans[0][1].truth, geometry.speed_in(rows[0][1].get("state"))
    baseline = [] if speed is None else plans[0][1].at_constant_velocity(speed).said
    reach = 2 * max(_NARROWEST_MAP, *(math.hypot(*point) for point in truth))
    others = [point for path in (baseline, *(plan.said for _, plan in plans)) for point in path]
    xs, ys = zip((0, 0), *truth, *(point for point in others if math.hypot(*point) <= reach), strict=True)
    span = 1.15 * max(_NARROWEST_MAP, max(xs) - min(xs), max(ys) - min(ys))
    top, left = (max(xs) + min(xs) + span) / 2, (max(ys) + min(ys) + span) / 2
    scale, step = _MAP_SIZE / span, next((each for each in _GRID_STEPS if span / each < 8), span)

    def placed(path: Sequence[Point]) -> list[Point]:
        return [(round((left - y) * scale, 1), round((top - x) * scale, 1)) for x, y in [(0, 0), *path]]

    def lines(edge: float) -> list[float]:
        return [round((edge % step + n * step) * scale, 1) for n in range(math.ceil(span / step))]

    return {
        "size": _MAP_SIZE,
        "step": step,
        "across": lines(top),
        "down": lines(left),
        "truth": placed(truth),
        "baseline": placed(baseline) if baseline else [],
        "runs": [
            {
                "run": run,
                "points": placed(plan.said),
                "score": f"{fmean(plan.errors):.2f} m" + ("" if plan.readable else ", unreadable"),
            }
            for run, plan in plans
        ],
    }


def _boxes(rows: Rows, frames: Sequence[Mapping[str, Any]]) -> Drawing:
    """On the frame of the first true box, or on a blank one where that is not to be had."""
    question, references, _ = _case(rows[0][1])
    truth, last = geometry.wanted(question, references).boxes[0], len(frames) - 1
    place = geometry.frame_of(truth[0], last)

    def on_it(boxes: Sequence[Box]) -> list[tuple[float, ...]]:
        corners = (box.corners for box in boxes if geometry.frame_of(box, last) == place)
        return [(min(a, c), min(b, d), abs(c - a), abs(d - b)) for a, b, c, d in corners]

    picture = thumbnail(frames[place]["path"]) if 0 <= place <= last else {}
    runs = [
        {
            "run": run,
            "boxes": on_it(said := read_boxes(row["answer"] or "")),
            "score": f"IoU {fmean(geometry.overlaps(*_case(row), len(frames))):.2f}"
            + ", unreadable" * (not said),
        }
        for run, row in rows
    ]
    # Boxes in shares or thousandths of the frame, as other tools keep them, would not lie on its pixels.
    right, bottom = (max(box.corners[edge] for box in truth) for edge in (2, 3))
    width, height = picture.get("size", (0, 0))
    if max(right, bottom) <= 1:
        view = (1.0, 1.0)
    elif right <= width + 1 and bottom <= height + 1:
        view = (width, height)
    else:
        picture, view = {}, (width := 1.3 * max(right, bottom * 4 / 3), width * 3 / 4)
    shape = picture.get("size", view)
    return {"data": picture.get("data"), "view": view, "shape": shape, "truth": on_it(truth), "runs": runs}


def _spread(
    questions: Sequence[Rows], badness: Callable[[Mapping[str, Any]], float], draw: Callable[[Rows], Drawing]
) -> Drawing:
    """Questions at even steps from the worst to the best, so that they show what is usual too."""
    ranked = sorted(questions, key=lambda rows: -fmean(badness(row) for _, row in rows))
    count = min(DRAWN, len(ranked))
    chosen = (ranked[n * (len(ranked) - 1) // max(1, count - 1)] for n in range(count))
    return {"of": len(ranked), "drawn": [draw(rows) | {"row": rows[0][1]} for rows in chosen]}


def geometry_drawings(results: Sequence[Result]) -> dict[str, Drawing]:
    """Some of the `paths` and of the `boxes`, each with every result's answer over the truth."""
    questions: dict[object, Rows] = defaultdict(list)
    frames: dict[str, Any] = {}
    for run, result in enumerate(results):
        frames = result["frames"] | frames
        for row in result["rows"]:
            if geometry.is_geometric(*(asked := _case(row)[:2])):
                questions[row["segment_id"], row["question_id"], asked].append((run, row))
    of_paths: dict[bool, list[Rows]] = {True: [], False: []}
    for rows in questions.values():
        of_paths[bool(geometry.plan(*_case(rows[0][1])))].append(rows)

    def shown(row: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
        return list(frames.get(row["segment_id"], ()))

    def error(row: Mapping[str, Any]) -> float:
        plan = geometry.plan(*_case(row))
        return fmean(plan.errors) if plan else -fmean(geometry.overlaps(*_case(row), len(shown(row))))

    return {
        "paths": _spread(of_paths[True], error, _path),
        "boxes": _spread(of_paths[False], error, lambda rows: _boxes(rows, shown(rows[0][1]))),
    }
