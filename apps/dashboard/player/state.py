"""The car's state in words, for each time of a scene's video."""

import json
from typing import NamedTuple

from pydantic import JsonValue

from drive_leo.scenes import Scene

_UNITS = {"mps": "m/s", "mps2": "m/s²", "dps": "°/s", "kmh": "km/h", "mph": "mph", "deg": "°", "m": "m"}
_UNKNOWN = "–"


class Gauges(NamedTuple):
    """`readings` holds times on the video's clock, each with a text for every one of the `names`."""

    names: list[str]
    readings: list[tuple[float, list[str]]]
    moving: bool


def _named(key: str) -> tuple[str, str]:
    """`yaw_rate_dps` is the yaw rate, in °/s."""
    stem, _, ending = key.rpartition("_")
    name, unit = (stem, _UNITS[ending]) if stem and ending in _UNITS else (key, "")
    return name.replace("_", " ").capitalize(), unit


def _text(key: str, value: JsonValue) -> str:
    if value is None:
        return _UNKNOWN
    if isinstance(value, float):
        value = f"{round(value, digits := 1 if _named(key)[1] else 2) or 0.0:.{digits}f}".replace("-", "−")
    words = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"{words} {_named(key)[1]}".strip()


def gauges(scene: Scene, start: float) -> Gauges | None:
    """`start` is the time, on the frames' clock, that the player shows as zero."""
    measured = dict.fromkeys(key for reading in scene.telemetry for key in reading.state)
    fixed = {key: value for key, value in (scene.state or {}).items() if key not in measured}
    # In the state's own order, since a first reading may lack some.
    first = (key for key in scene.state or () if key in measured)
    if not (keys := list(dict.fromkeys((*first, *measured, *fixed)))):
        return None
    states = [(reading.time - start, reading.state | fixed) for reading in scene.telemetry] or [(0, fixed)]
    readings = [(round(time, 3), [_text(key, state.get(key)) for key in keys]) for time, state in states]
    return Gauges([_named(key)[0] for key in keys], sorted(readings), bool(measured))
