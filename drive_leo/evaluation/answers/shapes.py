"""Paths and boxes, as models write them: in brackets, in JSON or in prose."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from drive_leo.boxes import Box, find_boxes
from drive_leo.evaluation.answers.quantities import LARGEST

Point = tuple[float, float]
Corners = tuple[float, float, float, float]

_NUMBER = r"(?>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
_LONE_NUMBER = re.compile(rf"(?<![\w.]){_NUMBER}(?!\w)")
_METRES = r"(?: ?m(?:et(?:er|re)s?)?\b)?"
_ITEM = rf"({_NUMBER}){_METRES}"
_NEXT = r"(?:\s*+[,;]\s*+|\s++)"
_GROUP = re.compile(rf"[(\[]\s*+{_ITEM}{_NEXT}{_ITEM}(?:{_NEXT}{_ITEM})?(?:{_NEXT}{_ITEM})?[\s,]*+[)\]]")
_BARE_PAIR = re.compile(rf"(?:^|(?<=[:;]))[ \t]*+(?:- )?{_ITEM}, ?{_ITEM}[ \t]*+(?=[;.,]?$|;)", re.MULTILINE)
_AXIS = re.compile(rf"\b([xy])(?:_?\d+|_m)? ?[:=]\s*+{_ITEM}")
_AXIS_LIST = re.compile(r"\b([xy])s? ?[:=]\s*+\[([^\[\]]*)\]")
_SIDE = re.compile(
    rf"(?<![\w.]){_ITEM} (?:to the |straight )?(forwards?|ahead|back(?:wards?)?|behind|left|right)\b"
)
_EDGES = {"x1": 0, "xmin": 0, "left": 0, "y1": 1, "ymin": 1, "top": 1}
_EDGES |= {"x2": 2, "xmax": 2, "right": 2, "y2": 3, "ymax": 3, "bottom": 3}
_EDGE = re.compile(rf"\b([xy]_?(?:[12]|min|max)|left|top|right|bottom) ?[:=]?\s*+({_NUMBER})")
_ASKS_FOR_BOX = re.compile(r"\bb?box|\blocate\b|\bcorners?\b")
_SPACING = re.compile(
    r"(\d+(?:\.\d+)?)[ -]?s(?:ec(?:ond)?s?)?[ -](?:intervals?|apart|steps?)\b"
    r"|\bevery (\d+(?:\.\d+)?) ?s(?:ec(?:ond)?s?)?\b|(\d+(?:\.\d+)?) ?hz\b"
)
_SOME_NUMBERS = re.compile(r"(?:\D*+\d++){4}")
_LONGEST_GAP = 40
_FEWEST_POINTS = 3
STEP = 0.5


class _Placed(NamedTuple):
    values: tuple[float, ...]
    start: int
    end: int


def _plain(text: str) -> str:
    return re.sub(r"[\"'*]", "", text.casefold().replace("−", "-"))


def _found(pattern: re.Pattern[str], text: str) -> list[_Placed]:
    return [
        _Placed(tuple(map(float, filter(None, found.groups()))), *found.span())
        for found in pattern.finditer(text)
    ]


def _paired(parts: Iterable[tuple[bool, float, re.Match[str]]]) -> list[_Placed]:
    """Points from their two coordinates in either order. Each part says whether it is the sideways one."""
    points, waiting = [], None
    for sideways, value, found in parts:
        if waiting and waiting[0] != sideways:
            values = (waiting[1], value) if sideways else (value, waiting[1])
            points.append(_Placed(values, waiting[2], found.end()))
            waiting = None
        else:
            waiting = sideways, value, found.start()
    return points


def _runs(points: Sequence[_Placed]) -> list[list[Point]]:
    """Points that follow each other make a path. Its times or headings are dropped."""
    runs = [[points[0].values]] if points else []
    for before, point in pairwise(points):
        if point.start - before.end > _LONGEST_GAP or len(point.values) != len(before.values):
            runs.append([])
        runs[-1].append(point.values)

    def timed(run: Sequence[tuple[float, ...]]) -> bool:
        return all(len(values) > 2 and values[0] == STEP * n for n, values in enumerate(run, 1))

    return [[(each[skip], each[skip + 1]) for each in run] for run in runs for skip in [int(timed(run))]]


def _paths(text: str) -> list[list[Point]]:
    """In the first way of writing points that the text has several in."""
    lists = {axis: _LONE_NUMBER.findall(values) for axis, values in _AXIS_LIST.findall(text)}
    if len(lists) == 2:
        return [[(float(x), float(y)) for x, y in zip(lists["x"], lists["y"], strict=False)]]
    ways: tuple[Callable[[], list[_Placed]], ...] = (
        lambda: [each for each in _found(_GROUP, text) if len(each.values) < 4],
        lambda: _paired((found[1] == "y", float(found[2]), found) for found in _AXIS.finditer(text)),
        lambda: _paired(
            (found[2] in ("left", "right"), float(found[1]) * (-1 if found[2][0] in "br" else 1), found)
            for found in _SIDE.finditer(text)
        ),
        lambda: _found(_BARE_PAIR, text),
    )
    return next((_runs(points) for way in ways if len(points := way()) > 1), [])


def _sane(groups: Iterable[Iterable[float]]) -> bool:
    return all(abs(value) < LARGEST for group in groups for value in group)


@lru_cache(maxsize=1 << 12)
def read_path(text: str, points: int | None = None) -> list[Point]:
    """The last path that has so many `points`, cut to them, or else the longest. It may be empty.

    A first point at the origin, where the car is now, is no waypoint.
    """
    text = _plain(text)
    paths = _paths(text)
    if not paths and points and len(flat := list(map(float, _LONE_NUMBER.findall(text)))) == 2 * points:
        paths = [list(zip(flat[::2], flat[1::2], strict=True))]
    if sum(map(len, paths)) == points:  # Each may stand in a sentence of its own.
        paths = [[point for path in paths for point in path]]
    path = max(reversed(paths), key=lambda each: min(len(each), points or len(each)), default=[])
    if path[:1] == [(0, 0)] and (len(path) == points + 1 if points else len(path) % 2 and len(path) > 5):
        path = path[1:]
    return path[:points] if _sane(path) else []


def _box(corners: Iterable[float]) -> Box:
    left, top, right, bottom = corners
    return Box((left, top, right, bottom), None, (0, 0))


def _boxes(text: str) -> list[Box]:
    if ours := find_boxes(text):
        return ours
    text = _plain(text)
    groups = [each.values for each in _found(_GROUP, text)]
    pairs = [values for values in groups if len(values) == 2]
    named = [(_EDGES[name.replace("_", "")], float(value)) for name, value in _EDGE.findall(text)]
    edges = [dict(named[start : start + 4]) for start in range(0, len(named), 4)]
    found: list[tuple[float, ...]] = (
        [values for values in groups if len(values) == 4]
        or [tuple(each[edge] for edge in range(4)) for each in edges if len(each) == 4]
        or [(*first, *second) for first, second in zip(pairs[::2], pairs[1::2], strict=False)]
    )
    return list(map(_box, found))


@lru_cache(maxsize=1 << 12)
def read_boxes(text: str) -> list[Box]:
    """An answer's boxes. Four numbers alone are one."""
    boxes = _boxes(text)
    if not boxes and len(numbers := _LONE_NUMBER.findall(re.sub(r"(?<=\d)px", "", text))) == 4:
        boxes = [_box(map(float, numbers))]
    return boxes if _sane(box.corners for box in boxes) else []


@lru_cache(maxsize=1 << 12)
def reference_boxes(question: str, reference: str) -> list[Box]:
    """A reference's boxes, if it is of that kind. Pairs of numbers are corners only where a box is named."""
    if not _SOME_NUMBERS.match(reference):
        return []
    named = _ASKS_FOR_BOX.search(f"{question} {reference}".casefold())
    whole = any(len(each.values) == 4 for each in _found(_GROUP, _plain(reference)))
    if not (named or whole or _EDGE.search(_plain(reference))):
        return []
    boxes = read_boxes(reference) if named else _boxes(reference)
    upright = all(left < right and top < bottom for (left, top, right, bottom), *_ in boxes)
    return boxes if upright and ("<box" in reference or whole or not _is_path(reference)) else []


def _is_path(reference: str) -> bool:
    return len(read_path(reference)) >= _FEWEST_POINTS and "box" not in reference.casefold()


def reference_path(reference: str) -> list[Point]:
    """A reference's waypoints, if it is of that kind. Objects' places, amid prose, are no path."""
    if not _SOME_NUMBERS.match(reference) or not _is_path(reference):
        return []
    between = re.findall(r"\d[)\]]([^()\[\]]*)[(\[][-+ ]?\d", reference)
    wordy = sum(len(re.findall(r"[^\W\d]{3,}", gap)) > 1 for gap in between)
    return [] if 2 * wordy > len(between) and not re.search(r"\d ?s", reference) else read_path(reference)


def seconds_apart(question: str, reference: str) -> float:
    """Between waypoints: the last spacing that the question or the reference states, or else `STEP`."""
    stated = _SPACING.findall(f"{question}\n{reference}".casefold())
    seconds, every, hertz = stated[-1] if stated else (STEP, "", "")
    return (1 / (float(hertz) or 1 / STEP) if hertz else float(seconds or every)) or STEP
