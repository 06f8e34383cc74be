"""When a series of images was taken, from the list of times beside them or from their names."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from drive_leo.errors import DriveLeoError
from drive_leo.progress import counted

from .clocks import DATED_NAME, Instant, named_time, parse_date_time, unix_seconds

TIME_LISTS = ("timestamps.txt", "times.txt")
_UNIX_NAME = re.compile(r"(?<![\da-z.])(1\d{9})(?:[._](\d{1,9})|((?:\d{3}){1,3}))?(?![\da-z])", re.IGNORECASE)
_FRACTION = re.compile(r"[-_.]?(\d{6}|\d{3})(?!\d)")


class Stamps(NamedTuple):
    """Each image's `seconds` from the first, whose own time is `start`, if that is known."""

    seconds: tuple[float, ...]
    start: Instant | None


def _stamps(times: Sequence[float], zoned: bool) -> Stamps:
    start = Instant(times[0], zoned) if unix_seconds(times[0]) else None
    return Stamps(tuple(round(time - times[0], 3) for time in times), start)


def time_list(folder: Path) -> Path | None:
    """KITTI keeps it beside the folder: `data/` in its raw drives, and `image_0/` in its odometry."""
    places = (
        [folder, folder.parent]
        if re.fullmatch(r"data\w*|images?(_\d+)?|frames|rgb", folder.name)
        else [folder]
    )
    return next((path for place in places for name in TIME_LISTS if (path := place / name).is_file()), None)


def _listed_time(line: str) -> tuple[float, bool]:
    if instant := parse_date_time(line):
        return instant
    number = float(line)
    return unix_seconds(number) or number, True


def listed_stamps(listing: Path, paths: Sequence[Path], otherwise: str = "remove it") -> Stamps:
    """It has a line for each image or, where some were deleted, for each number in their names."""
    try:
        lines = [line.strip() for line in listing.read_text("utf-8-sig").splitlines()]
        times = [_listed_time(line) for line in lines if line and not line.startswith("#")]
    except (ValueError, DriveLeoError) as error:
        raise DriveLeoError(
            f"{listing} does not hold one time on each line ({str(error).split(';')[0][:100]}); "
            f"mend it, or {otherwise}."
        ) from None
    if len(times) != len(paths):
        if not all(path.stem.isdecimal() and int(path.stem) < len(times) for path in paths):
            raise DriveLeoError(
                f"{listing} has {counted(len(times), 'time')} for {counted(len(paths), 'image')}; "
                f"mend it, or {otherwise}."
            )
        times = [times[int(path.stem)] for path in paths]
    if wrong := [path for path, (a, b) in zip(paths[1:], pairwise(times), strict=True) if not a[0] <= b[0]]:
        raise DriveLeoError(f"{listing}: the time goes back at {wrong[0].name}; mend it, or {otherwise}.")
    return _stamps([seconds for seconds, _ in times], times[0][1])


def _named(stem: str) -> Instant | None:
    if found := _UNIX_NAME.findall(stem):
        seconds, *fractions = found[-1]
        return Instant(float(f"{seconds}.{''.join(fractions) or 0}"), True)
    if (dated := DATED_NAME.search(stem)) and (start := named_time(dated)):
        fraction = _FRACTION.match(stem, dated.end())
        return Instant(start + float(f"0.{fraction[1]}" if fraction else 0), False)
    return None


def named_stamps(paths: Sequence[Path]) -> Stamps | None:
    """From names that are all Unix times or dates, and that rise."""
    if len(paths) < 2 or not _named(paths[0].stem):
        return None
    times = [time for path in paths if (time := _named(path.stem))]
    steps = [later.seconds - earlier.seconds for earlier, later in pairwise(times)]
    # A date and then a counter, as in 20240105_120000_001, would pass for a thousand images a second.
    if len(times) < len(paths) or min(steps) < 0.004 or (not times[0].zoned and _counts(paths)):
        return None
    return _stamps([time.seconds for time in times], times[0].zoned)


def _counts(paths: Sequence[Path]) -> bool:
    """Whether all of the names hold one date, and differ only in a number that follows it."""
    return len({found[0] for path in paths if (found := DATED_NAME.search(path.stem))}) == 1
