"""What the names in a folder of images tell: which belong together, and how far apart they were taken."""

import re
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from drive_leo.progress import counted, notify
from drive_leo.scenes import FRONT_CAMERA

from ..common.paths import folded, some_of
from .cameras import camera_word

# The letters a to f alone may be the start of a hash.
_PREFIX = re.compile(r"\D*[^\W\da-f_]\D*")
_UNIX_TIME = re.compile(r"(?:.*\D)?(1\d{9})(?:\.(\d+)|((?:\d{3}){1,3}))?")
_COUNTER = re.compile(r"(\D*)(\d+)(\D*)")


def series_in(folder: Path, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """A folder's images by camera, or by the word before their number. One series has no name."""
    keys = [camera_word(path.stem) for path in paths]
    if FRONT_CAMERA not in keys or len(set(keys)) == 1:
        starts = (_PREFIX.match(folded(path.stem)) for path in paths)
        keys = [start[0].strip("-_. (") if start else "" for start in starts]
    # Where most names stand alone, they are not numbered at all.
    if not 1 < len(set(keys)) <= len(paths) / 2:
        return {"": list(paths)}
    series: dict[str, list[Path]] = {}
    for key, path in zip(keys, paths, strict=True):
        series.setdefault(key, []).append(path)
    firsts = some_of([own[0].name for own in series.values()])
    notify(
        f"{folder} holds {len(series):,} series of images, which begin with {firsts}; each is a recording."
    )
    return series


def _unix_times(paths: Sequence[Path]) -> list[float]:
    stamps = [_UNIX_TIME.fullmatch(path.stem) for path in paths]
    times = [float(f"{stamp[1]}.{stamp[2] or stamp[3] or 0}") for stamp in stamps if stamp]
    return times if len(times) == len(paths) else []


def _counters(paths: Sequence[Path]) -> list[float]:
    """The one number in each name, unless it is a date and a time of day, which do not count evenly."""
    found = [_COUNTER.fullmatch(path.stem) for path in paths]
    numbers = [float(one[2]) for one in found if one and len(one[2]) < 12]
    return numbers if len(numbers) == len(paths) else []


def check_spacing(paths: Sequence[Path], rate: float) -> None:
    """Images are timed by their places, so say where their names tell otherwise."""
    times = _unix_times(paths)
    steps = [later - earlier for earlier, later in pairwise(times or _counters(paths))]
    if not steps or (usual := statistics.median_low(steps)) <= 0:
        return
    even = [step for step in steps if step < 1.75 * usual]
    if times and sum(even) > 0 and abs((true := len(even) / sum(even)) / rate - 1) > 0.05:
        notify(
            f"{paths[0].parent}: the names look like times, at {true:.3g} images a second, but the images "
            f"are taken to be at {rate:g}; give --image-rate {true:.3g} if they are."
        )
    if len(even) < len(steps):
        before, after = next(
            pair for pair, step in zip(pairwise(paths), steps, strict=True) if step > max(even)
        )
        notify(
            f"{before.parent}: the names have {counted(len(steps) - len(even), 'gap')}, first from "
            f"{before.name} to {after.name}, but the images are timed as if none were missing; put each "
            "stretch in a folder of its own if that matters."
        )
