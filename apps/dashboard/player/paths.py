"""Paths from above, with the car heading up the page, and a metre as long across as it is ahead."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]

SIDE = 200
_MARGIN = 16
_FEWEST_METRES = 6


class Line(NamedTuple):
    name: str
    tone: str
    points: Sequence[Point]


class Plot(NamedTuple):
    """In a square of `side` units, with y down. `ahead` and `across` place the grid, `step` metres apart."""

    side: int
    car: Point
    lines: list[Line]
    step: float
    ahead: list[tuple[float, float]]
    across: list[float]


def plot(lines: Sequence[Line]) -> Plot:
    """The lines' points are in metres from the car, x forward and y left."""
    xs, ys = zip((0.0, 0.0), *(point for line in lines for point in line.points), strict=True)
    span = max(max(xs) - min(xs), max(ys) - min(ys), _FEWEST_METRES)
    scale, middle = (SIDE - 2 * _MARGIN) / span, ((max(xs) + min(xs)) / 2, (max(ys) + min(ys)) / 2)

    def place(x: float, y: float) -> Point:
        return round(SIDE / 2 - (y - middle[1]) * scale, 1), round(SIDE / 2 - (x - middle[0]) * scale, 1)

    power = 10 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6)
    grid = [(count * step, *place(count * step, count * step)) for count in range(-8, 9)]
    return Plot(
        SIDE,
        place(0, 0),
        [line._replace(points=[place(*point) for point in line.points]) for line in lines],
        step,
        [(metres, down) for metres, _, down in grid if 0 < down < SIDE],
        [right for _, right, _ in grid if 0 < right < SIDE],
    )
