"""Paths and boxes, as models write them: in brackets, in JSON or in prose."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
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
_GROUP = re.compile(rf"[(\[]\s*+{_ITEM}{_NEXT}{_ITEM}{f'(?:{_NEXT}{_ITEM})?' * 3}[\s,]*+[)\]]")
_BARE_PAIR = re.compile(rf"(?:^|(?<=[:;]))[ \t]*+(?:- )?{_ITEM}, ?{_ITEM}[ \t]*+(?=[;.,]?$|;)", re.MULTILINE)
_AXIS = re.compile(rf"\b([xy])(?:_?\d+|_m)? ?[:=]\s*+{_ITEM}")
_AXIS_LIST = re.compile(r"\b([xy])s? ?[:=]\s*+\[([^\[\]]*)\]")
_SIDE = re.compile(
    rf"(?<![\w.]){_ITEM} (?:to the |straight )?(forwards?|ahead|back(?:wards?)?|behind|left|right)\b"
)
_EDGES = {"x1": 0, "xmin": 0, "left": 0, "y1": 1, "ymin": 1, "top": 1}
_EDGES |= {"x2": 2, "xmax": 2, "right": 2, "y2": 3, "ymax": 3, "bottom": 3}
_EDGE = re.compile(rf"\b([xy]_?(?:[12]|min|max)|left|top|right|bottom) ?[:=]?\s*+({_NUMBER})")
_SIZED = re.compile(
    rf"\b(?:x|left) ?[:=]\s*+{_ITEM}{_NEXT}(?:y|top) ?[:=]\s*+{_ITEM}{_NEXT}"
    rf"(?:w|width) ?[:=]\s*+{_ITEM}{_NEXT}(?:h|height) ?[:=]\s*+{_ITEM}"
)
_TABLE_HEAD = re.compile(r"^((?:\|[^|\n]*)*?)\| *x\b[^|\n]*\| *y\b.*", re.MULTILINE)
# Between two points, a list's own bracket or a heading begins another path.
_ANOTHER = re.compile(r"^[^\[]*\]|\[[^\[\]]*$|\b(?:trajectory|waypoints|path|plan|history)\s*:")
_PAST = re.compile(r"\b(?:histor(?:y|ical)|past|previous)\b[^.:]{0,40}:\W*$")
_BETWEEN_WAYPOINTS = re.compile(r"(?:way)?points?|steps?|then|and|next|finally|time|sec|seconds?|position")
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


def _runs(text: str, points: Sequence[_Placed], wanted: int | None) -> list[list[Point]]:
    """Points that follow each other make a path, unless it is called the past."""
    lists: list[list[list[_Placed]]] = []
    for before, point in zip([None, *points], points, strict=False):
        gap = text[before.end : point.start] if before else ""
        if not before or len(point.values) != len(before.values) or (len(gap) > 2 and _ANOTHER.search(gap)):
            lists.append([[]])
        elif len(gap) > _LONGEST_GAP:
            lists[-1].append([])
        lists[-1][-1].append(point)
    # Each of the points may stand in a sentence of its own.
    joined = ([[*chain(*runs)]] if sum(map(len, runs)) == wanted else runs for runs in lists)
    return [
        _untimed([point.values for point in run])
        for run in chain(*joined)
        if not _PAST.search(text, max(0, run[0].start - 80), run[0].start)
    ]


def _untimed(run: Sequence[tuple[float, ...]]) -> list[Point]:
    """Without the times before the coordinates, or the headings and speeds after them."""
    timed = all(len(values) > 2 and values[0] == STEP * n for n, values in enumerate(run, 1))
    return [(values[timed], values[timed + 1]) for values in run]


def _tabled(text: str) -> list[_Placed]:
    if not (head := _TABLE_HEAD.search(text)):
        return []
    row = re.compile(rf"^(?:\|[^|\n]*){{{head[1].count('|')}}}\| *{_ITEM} *\| *{_ITEM} *\|.*", re.MULTILINE)
    return _found(row, text)


def _paths(text: str, wanted: int | None) -> list[list[Point]]:
    """In the first way of writing points that the text has several in."""
    lists = {axis: _LONE_NUMBER.findall(values) for axis, values in _AXIS_LIST.findall(text)}
    if len(lists) == 2:
        return [[(float(x), float(y)) for x, y in zip(lists["x"], lists["y"], strict=False)]]
    ways: tuple[Callable[[], list[_Placed]], ...] = (
        # In a reference, four numbers are a box.
        lambda: [each for each in _found(_GROUP, text) if wanted or len(each.values) < 4],
        lambda: _paired((found[1] == "y", float(found[2]), found) for found in _AXIS.finditer(text)),
        lambda: _paired(
            (found[2] in ("left", "right"), float(found[1]) * (-1 if found[2][0] in "br" else 1), found)
            for found in _SIDE.finditer(text)
        ),
        lambda: _tabled(text),
        lambda: _found(_BARE_PAIR, text),
    )
    return next((_runs(text, points, wanted) for way in ways if len(points := way()) > 1), [])


def _sane(groups: Iterable[Iterable[float]]) -> bool:
    return all(abs(value) < LARGEST for group in groups for value in group)


@lru_cache(maxsize=1 << 12)
def read_path(text: str, points: int | None = None) -> list[Point]:
    """The last path that has so many `points`, cut to them, or else the longest. It may be empty.

    A first point at the origin, where the car is now, is no waypoint.
    """
    text = _plain(text)
    paths = _paths(text, points)
    if not paths and points and len(flat := list(map(float, _LONE_NUMBER.findall(text)))) == 2 * points:
        paths = [list(zip(flat[::2], flat[1::2], strict=True))]
    path = max(reversed(paths), key=lambda each: min(len(each), points or len(each)), default=[])
    if path[:1] == [(0, 0)] and (len(path) == points + 1 if points else len(path) % 2 and len(path) > 5):
        path = path[1:]
    return path[:points] if _sane(path) else []


def _box(corners: Iterable[float]) -> Box:
    left, top, right, bottom = corners
    return Box((left, top, right, bottom), None, (0, 0))


def _is_box(values: Sequence[float]) -> bool:
    """A detector puts its confidence after the corners."""
    return len(values) == 4 or (len(values) == 5 and 0 < values[4] < 1)


def _boxes(text: str) -> list[Box]:
    if ours := find_boxes(text):
        return ours
    text = _plain(text)
    groups = [each.values for each in _found(_GROUP, text)]
    pairs = [values for values in groups if len(values) == 2]
    named = [(_EDGES[name.replace("_", "")], float(value)) for name, value in _EDGE.findall(text)]
    edges = [dict(named[start : start + 4]) for start in range(0, len(named), 4)]
    found: list[tuple[float, ...]] = (
        [values[:4] for values in groups if _is_box(values)]
        or [(x, y, x + width, y + height) for (x, y, width, height), *_ in _found(_SIZED, text)]
        or [tuple(each[edge] for edge in range(4)) for each in edges if len(each) == 4]
        or [(*first, *second) for first, second in zip(pairs[::2], pairs[1::2], strict=False)]
    )
    return list(map(_box, dict.fromkeys(found)))  # One that is given again is the same box.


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
    if not (named or whole or _EDGE.search(_plain(reference)) or _SIZED.search(_plain(reference))):
        return []
    boxes = read_boxes(reference) if named else _boxes(reference)
    sizes = [min(right - left, bottom - top) for (left, top, right, bottom), *_ in boxes]
    upright = sizes and min(sizes) >= 0 and max(sizes) > 0
    return boxes if upright and ("<box" in reference or whole or not _is_path(reference)) else []


def is_inverted(reference: str) -> bool:
    """Whether it holds four numbers that cannot be corners, as a box's place and size often cannot."""
    groups = (each.values for each in _found(_GROUP, _plain(reference)))
    return any(len(v) == 4 and (0 < v[2] < v[0] or 0 < v[3] < v[1]) for v in groups)


def _is_path(reference: str) -> bool:
    return len(read_path(reference)) >= _FEWEST_POINTS and "box" not in reference.casefold()


def reference_path(reference: str) -> list[Point]:
    """A reference's waypoints, if it is of that kind. Objects' places, amid prose, are no path."""
    if not _SOME_NUMBERS.match(reference) or not _is_path(reference):
        return []
    between = re.findall(r"\d[)\]]([^()\[\]]*)[(\[][-+ ]?\d", reference)
    wordy = sum(
        not all(map(_BETWEEN_WAYPOINTS.fullmatch, re.findall(r"[^\W\d_]{3,}", gap.casefold())))
        for gap in between
        if "}" not in gap
    )
    return [] if 2 * wordy > len(between) and not re.search(r"\d ?s", reference) else read_path(reference)


def seconds_apart(question: str, reference: str) -> float:
    """Between waypoints: the last spacing that the question or the reference states, or else `STEP`."""
    stated = _SPACING.findall(f"{question}\n{reference}".casefold())
    seconds, every, hertz = stated[-1] if stated else (STEP, "", "")
    return (1 / (float(hertz) or 1 / STEP) if hertz else float(seconds or every)) or STEP
