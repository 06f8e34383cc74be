"""What a log's columns mean. A unit or a direction that a name leaves open is found from the positions."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify

from .track import LONGEST_STEP, Series, Track, travel_direction

TIME_NAMES = (
    *("time", "timestamp", "t", "ts", "stamp", "datetime", "utc", "epoch", "seconds", "sec", "elapsed"),
    *("secondselapsed", "elapsedtime", "timeelapsed", "isotime", "unixtime", "utctime", "gpstime"),
    *("utime", "devicetime", "videotime", "cts"),
)
_METRES = {"m": 1.0, "meters": 1.0, "metres": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "km": 1000.0}
_ANGLES = {"deg": math.radians(1), "degrees": math.radians(1), "rad": 1.0, "radians": 1.0}
_SPEEDS = {"mps": 1.0, "ms": 1.0, "kmh": 1 / 3.6, "kph": 1 / 3.6, "kmph": 1 / 3.6, "mph": 0.44704}
_SPEEDS |= dict.fromkeys(("meterssecond", "meterspersecond", "metrespersecond"), 1.0)
_SPEEDS |= dict.fromkeys(("kn", "kt", "kts", "knots"), 1852 / 3600)
SECONDS = dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0) | {"us": 1e-6, "ns": 1e-9, "min": 60.0}
SECONDS |= dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3)
_QUANTITIES: dict[str, tuple[str, Mapping[str, float]]] = {
    "time": (f"(?:{'|'.join(TIME_NAMES)})(?:utc)?", SECONDS),
    "date": ("date", {}),
    "file": ("file|filename|video|recording", {}),
    "speed": ("(?:2d)?speed(?:obd|gps)?|velocity|vel|v|vego|groundspeed|linearx", _SPEEDS),
    "x": ("t?x|east|easting", _METRES),
    "y": ("t?y|north|northing", _METRES),
    "latitude": ("lat|latitude", {"deg": 1.0, "degrees": 1.0}),
    "longitude": ("lon|lng|long|longitude", {"deg": 1.0, "degrees": 1.0}),
    "heading": ("heading|yaw|course|bearing|theta|direction|track", _ANGLES),
    "yaw_rate": ("yawrate", {"dps": _ANGLES["deg"], "degs": _ANGLES["deg"], "rps": 1.0, "rads": 1.0}),
}
_WHOSE = "(?:gps|gnss|ego|vehicle|car|carstate|pos|position|pose|location|utm|field|twist|translation)*"
_CONTROLS = re.compile(
    rf"{_WHOSE}(?:steer(?:ing)?(?:wheel)?(?:angle)?|throttle|brake|gear|turnsignal|indicator|blinker)"
    "(?:deg|rad|pct|percent|pressed|pedal)?"
)
_EQUATOR_METRES, _ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999e-3  # WGS 84


class Meaning(NamedTuple):
    """`scale` brings a column to metres, seconds and radians. It is None where the name has no unit."""

    quantity: str
    scale: float | None


class Column(NamedTuple):
    name: str
    series: Series
    scale: float | None


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.casefold().replace("°", "deg").replace("μ", "u"))


def meaning(name: str) -> Meaning | None:
    """`Speed (km/h)` and `gps_speed_kph` mean the same."""
    for quantity, (words, units) in _QUANTITIES.items():
        if found := re.fullmatch(f"{_WHOSE}(?:{words})({'|'.join(units)})?", _key(name)):
            return Meaning(quantity, 1e-3 if found[0] == "cts" else units.get(found[1]))  # GoPro's clock
    return None


def is_control(name: str) -> bool:
    """What the driver is doing now. Any other column might tell the future, so it must be asked for."""
    return bool(_CONTROLS.fullmatch(_key(name)))


def _position(columns: Mapping[str, Column], where: str) -> Series | None:
    # Beside a latitude, an x with no unit may be an accelerometer's.
    pairs = [("x", "y"), ("longitude", "latitude")][:: 1 if "x" in columns and columns["x"].scale else -1]
    if (pair := next((pair for pair in pairs if {*pair} <= columns.keys()), None)) is None:
        return None
    first, second = (columns[name] for name in pair)
    times, *places = np.intersect1d(first.series.times, second.series.times, return_indices=True)
    x, y = (c.series.values[at] * (c.scale or 1) for c, at in zip((first, second), places, strict=True))
    if pair[0] == "x":
        return Series(times, x + 1j * y) if len(times) else None
    if (np.abs(y) > 90).any() or (np.abs(x) > 360).any():
        raise DriveLeoError(f"{where}: {second.name} and {first.name} are not on the globe; give degrees.")
    fixed = (x != 0) | (y != 0)  # Receivers write zeros until they have a fix.
    if not fixed.any():
        return None
    east, north = np.unwrap(np.radians(x[fixed])), np.radians(y[fixed])
    # Step by step, so that a metre is a metre however far the drive goes.
    squeeze = 1 - _ECCENTRICITY_SQUARED * np.sin(north[1:]) ** 2
    steps = np.diff(east) * np.cos(north[1:]) + 1j * np.diff(north) * (1 - _ECCENTRICITY_SQUARED) / squeeze
    return Series(times[fixed], np.concatenate([[0], np.cumsum(steps * _EQUATOR_METRES / np.sqrt(squeeze))]))


def _speed(column: Column, position: Series | None, where: str) -> Series | None:
    """None where its unit can't be told."""
    series, scale = column.series, column.scale
    travelled = np.abs(position.rate().values) if position else np.zeros(0)
    logged = np.abs(series.held(position.times)) if position else travelled
    if (moving := (travelled > 0) & (logged > 3)).sum() >= 5:
        found = float(np.median(travelled[moving] / logged[moving]))
        scale = scale or min(_SPEEDS.values(), key=lambda unit: abs(math.log(found / unit)))
        if abs(math.log(found / scale)) > 0.3:
            raise DriveLeoError(
                f"{where}: its positions move {found / scale:.3g} times as fast as {column.name} says; "
                "end each column's name with its true unit, as in time_ms, x_m and speed_kmh."
            )
    return Series(series.times, series.values * scale) if scale else None


def _heading(column: Column, position: Series, where: str) -> Series | None:
    """Degrees or radians, from north or from x, and either way round: whichever the path bears out."""
    series = column.series
    moving = np.abs(position.rate().values) > 1
    moving &= ~np.isnan(logged := series.held(position.times))
    if not moving.any():
        return None
    travel, logged = travel_direction(position).values[moving], logged[moving]
    scales = [column.scale] if column.scale else [_ANGLES["deg"], 1.0]
    readings = [
        (sign * scale, math.radians(zero))
        for scale in scales
        for sign, zero in ((1, 0), (-1, 90), (-1, 0), (1, 90), (1, -90), (-1, -90), (1, 180), (-1, 180))
    ]
    errors = [np.abs(np.angle(np.exp(1j * (logged * scale + zero - travel)))) for scale, zero in readings]
    # Capped, so that a stretch in reverse counts alike against all of them.
    best = int(np.argmin([np.minimum(error, 1).mean() for error in errors]))
    if np.median(errors[best]) > math.radians(10):
        notify(f"{where}: {column.name} does not follow the positions, so the direction of travel is used.")
        return None
    return Series(series.times, series.values * readings[best][0] + readings[best][1])


def _summed(rate: Series) -> Series:
    steps = np.diff(rate.times) * (rate.values[1:] + rate.values[:-1]) / 2
    return Series(rate.times, np.concatenate([[0], np.cumsum(steps)]))


def _reckoned(speed: Series, yaw_rate: Series) -> tuple[Series | None, Series]:
    """The position and heading of a car that logs neither."""
    heading = _summed(yaw_rate)
    facing = heading.held(speed.times)
    known = speed.times - Series(heading.times, heading.times).held(speed.times) <= heading.longest
    velocity = Series(speed.times[known], speed.values[known] * np.exp(1j * facing[known]))
    return _summed(velocity) if known.any() else None, heading


def make_track(columns: Mapping[str, Column], others: Mapping[str, Series], where: str) -> Track:
    """`columns` are by their quantity."""
    position, others = _position(columns, where), dict(others)
    speed = _speed(columns["speed"], position, where) if "speed" in columns else None
    if "speed" in columns and not speed and not position:
        notify(
            f"{where}: {columns['speed'].name} has no unit, so the state holds it as it is; "
            "name it speed_mps, speed_kmh or speed_mph."
        )
        others = {"speed": columns["speed"].series} | others
    heading = _heading(columns["heading"], position, where) if position and "heading" in columns else None
    if speed and not position and (turning := columns.get("yaw_rate")) and turning.scale:
        position, heading = _reckoned(
            speed, Series(turning.series.times, turning.series.values * turning.scale)
        )
    if not (position or speed or others):
        raise DriveLeoError(
            f"{where} has no speed and no position; give speed_mps, x_m and y_m, or latitude and longitude."
        )
    if (step := min(one.step for one in (position, speed, *others.values()) if one)) > LONGEST_STEP:
        raise DriveLeoError(
            f"{where} has a sample every {step:g} s, and needs one every {LONGEST_STEP:g} s at least; "
            "if its times are not in seconds, end that column's name with the unit, as in time_ms."
        )
    return Track(position, heading, speed, others)
