"""A drive's samples over time, in metres, seconds and radians that grow to the left.

The state at a time is worked out from samples up to that time alone, so it can't give the path away.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drive_leo.scenes import State

Numbers = NDArray[np.float64]

WAYPOINTS, WAYPOINT_SECONDS = 6, 0.5
PLAN_SECONDS = WAYPOINTS * WAYPOINT_SECONDS
LONGEST_STEP = 2.5
_TOLERANCE = 0.0011  # Logs round their times to a millisecond.
_SPAN = 0.45  # A rate is taken over at least this many seconds, since one step is mostly noise.
_STANDING_MPS, _FASTEST_MPS = 0.3, 150.0
_STRIDE_METRES = 2.0


@dataclass(frozen=True, eq=False)
class Series:
    """One quantity at rising times. A position is a complex number, x + iy. NaN is a value not known."""

    times: Numbers
    values: NDArray[Any]

    @cached_property
    def step(self) -> float:
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0

    @cached_property
    def longest(self) -> float:
        """The longest time between samples that is no gap."""
        return min(max(0.5, 1.75 * self.step), LONGEST_STEP) + _TOLERANCE

    @cached_property
    def runs(self) -> NDArray[np.intp]:
        """Each sample's stretch between gaps, by number. A position that leaps is a gap too."""
        steps = np.diff(self.times)
        broken = steps > self.longest
        if np.iscomplexobj(self.values):
            broken |= np.abs(np.diff(self.values)) > _FASTEST_MPS * np.maximum(steps, 0.1)
        return np.concatenate([[0], np.cumsum(broken)])

    def gaps(self) -> list[tuple[float, float]]:
        return [(self.times[place], self.times[place + 1]) for place in np.flatnonzero(np.diff(self.runs))]

    def _before(self, times: Any) -> Any:
        return np.searchsorted(self.times, times + _TOLERANCE, side="right") - 1

    def latest(self, time: float) -> Any:
        """The last value up to `time`, unless it is too old to stand for it."""
        place = self._before(time)
        if place < 0 or time - self.times[place] > self.longest:
            return None
        value = self.values.item(place)
        return None if isinstance(value, float) and math.isnan(value) else value

    def held(self, times: Numbers) -> NDArray[Any]:
        """The last value up to each of the times, however old."""
        return np.where((places := self._before(times)) < 0, np.nan, self.values[places])

    def between(self, times: Numbers) -> NDArray[Any] | None:
        """Interpolated at rising times, if no gap lies among them."""
        first, last = self._before(times[0]), np.searchsorted(self.times, times[-1] - _TOLERANCE)
        if first < 0 or last == len(self.times) or self.runs[first] != self.runs[last]:
            return None
        near = slice(max(0, first - 1), last + 2)
        return np.asarray(np.interp(times, self.times[near], self.values[near]))

    def rate(self, span: float = _SPAN) -> "Series":
        """The change a second, over the `span` that leads up to each sample."""
        earlier = self._before(self.times - span)
        known = (earlier >= 0) & (self.runs[earlier] == self.runs)
        seconds = np.where(known, self.times - self.times[earlier], 1.0)
        return Series(self.times, np.where(known, (self.values - self.values[earlier]) / seconds, np.nan))


@dataclass(frozen=True)
class Ahead:
    """The waypoints in the car's frame, x forward and y left, and the degrees that it turns to the left."""

    waypoints: list[tuple[float, float]]
    turn: float


def _places_by_run(series: Series) -> list[NDArray[np.intp]]:
    return np.split(np.arange(len(series.times)), np.flatnonzero(np.diff(series.runs)) + 1)


def _filled(angles: Series, known: NDArray[np.bool_]) -> Series:
    """Unwrapped, with the last known angle since a gap in place of each other one, or else the first."""
    places = [
        np.maximum.accumulate(np.where(known[run], run, run[known[run].argmax()]))
        for run in _places_by_run(angles)
    ]
    return Series(angles.times, np.unwrap(angles.values[np.concatenate(places)]))


def travel_direction(position: Series) -> Series:
    """The way that the path runs at each sample, from points far enough apart that jitter does not count."""
    angles = np.zeros(len(position.times))
    for run in _places_by_run(position):
        points = position.values[run].tolist()
        kept, along = [0], [0.0]
        passed = np.zeros(len(run))
        for place, point in enumerate(points):
            stride = abs(point - points[kept[-1]])
            passed[place] = along[-1] + stride
            if stride >= _STRIDE_METRES:
                kept.append(place)
                along.append(along[-1] + stride)
        if len(kept) > 1:
            tangents = np.gradient(position.values[run][kept], along, edge_order=2 if len(kept) > 2 else 1)
            angles[run] = np.interp(passed, along, np.unwrap(np.angle(tangents)))
    return Series(position.times, angles)


class Track:
    """`heading` is the way that the car faces, from the x axis. `others` go into the state as they are."""

    def __init__(
        self,
        position: Series | None = None,
        heading: Series | None = None,
        speed: Series | None = None,
        others: Mapping[str, Series] | None = None,
    ) -> None:
        self.measured = [one for one in (position, heading, speed, *(others or {}).values()) if one]
        velocity = position and position.rate()
        if velocity and not speed:
            forward = (velocity.values * np.exp(-1j * heading.held(velocity.times))).real if heading else 1
            speed = Series(velocity.times, np.abs(velocity.values) * np.where(forward < 0, -1, 1))
        if heading:
            # A car that stands does not turn, whatever its GPS says.
            moving = np.abs(speed.held(heading.times)) if speed else np.ones(len(heading.times))
            heading = _filled(heading, ~(moving < _STANDING_MPS))
        turning = heading.rate() if heading else velocity and self._turning(velocity)
        self.position, self._heading = position, heading
        self._derived = {
            "speed_mps": (speed, 1.0, 2),
            "acceleration_mps2": (speed and speed.rate(2 * _SPAN), 1.0, 2),
            "yaw_rate_dps": (turning, math.degrees(1), 1),
        }
        self._others = dict(others or {})

    @staticmethod
    def _turning(velocity: Series) -> Series:
        fast = np.abs(velocity.values) > 1
        rate = _filled(Series(velocity.times, np.nan_to_num(np.angle(velocity.values))), fast).rate()
        was_fast = Series(velocity.times, fast).held(velocity.times - _SPAN) == 1
        return Series(rate.times, np.where(fast & was_fast, rate.values, np.nan))

    @property
    def span(self) -> tuple[float, float]:
        return min(one.times[0] for one in self.measured), max(one.times[-1] for one in self.measured)

    def gaps(self) -> list[tuple[float, float]]:
        return sorted({gap for one in self.measured for gap in one.gaps()})

    def state_at(self, time: float) -> State:
        """Empty where nothing is known."""
        state: State = {}
        for name, (series, scale, digits) in self._derived.items():
            if series and (value := series.latest(time)) is not None:
                state[name] = round(value * scale, digits) + 0.0
        values = ((name, series.latest(time)) for name, series in self._others.items())
        return state | {name: value for name, value in values if value is not None}

    @cached_property
    def _facing(self) -> Series | None:
        return self._heading or (self.position and travel_direction(self.position))

    def ahead(self, time: float) -> Ahead | None:
        """None unless the samples cover all of the seconds that follow `time`."""
        times = time + WAYPOINT_SECONDS * np.arange(WAYPOINTS + 1)
        points = self.position.between(times) if self.position else None
        facing = self._facing.between(times) if self._facing else None
        if points is None or facing is None:
            return None
        seen = ((points[1:] - points[0]) * np.exp(-1j * facing[0])).tolist()
        waypoints = [(round(point.real, 2) + 0.0, round(point.imag, 2) + 0.0) for point in seen]
        return Ahead(waypoints, math.degrees(facing[-1] - facing[0]))
