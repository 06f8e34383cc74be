"""Putting recordings on the clock of the car's log."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.progress import counted, notify
from drive_leo.storage.files import StrPath

from ..common.clocks import DAY, Instant, date_text, parse_date_time, parse_time, unix_seconds
from ..common.paths import existing, folded, list_files, some_of
from ..common.results import BadInput
from ..telemetry.reading import Log, read_logs
from ..telemetry.track import Track
from .finding import FootageNames
from .footage import Footage

_ZONES = (*range(-12, 15), -9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 9.5, 10.5)
_LOG_SUFFIXES = (".gpx", ".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")
_SAME_LENGTH_SECONDS = 2.0
_REMEDY = "give --telemetry-start, the log's time at the first frame"


@typed_call
@dataclass(frozen=True)
class Telemetry:
    """`path` is a table, a GPX track, or a folder of them that are named after the recordings.

    `start` is the log's time at the first frame, where the clocks do not tell it. `state_columns` join the
    state. `plan` derives questions on the next 3 s, and `command` puts the way that it goes in the state.
    """

    path: StrPath
    start: str | float | None = None
    state_columns: Sequence[str] = ()
    plan: bool = False
    command: bool = False


class Synced(NamedTuple):
    """A recording's time plus `shift` is the track's."""

    track: Track
    shift: float

    def has_plan(self, time: float) -> bool:
        return self.track.ahead(time + self.shift) is not None


def _given_start(given: str | float) -> float:
    text = str(given).strip()
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return unix_seconds(number) or number
    try:
        return instant.seconds if (instant := parse_date_time(text)) else parse_time(text)
    except DriveLeoError:
        raise DriveLeoError(
            f"--telemetry-start is {text!r}; give seconds, or a time such as 2024-01-05T14:30:00+01:00."
        ) from None


def _shown(time: float, log: Log) -> str:
    return date_text(time).replace(" ", "T") + "Z" * log.zoned if log.dated else f"{time:g}"


def _covered(log: Log, spans: Sequence[tuple[float, float]], origin: float) -> float:
    """The seconds of the recordings that the log has, if the first of them starts at its time `origin`."""
    first, last = log.track.span
    return sum(max(0.0, min(origin + b + 0.001, last) - max(origin + a, first)) for a, b in spans)


def _by_date(log: Log, start: Instant, spans: Sequence[tuple[float, float]], name: str) -> float:
    """A dashcam names its files in local time, and GPS counts in UTC."""
    if start.zoned == log.zoned and _covered(log, spans, start.seconds):
        return start.seconds
    zones = () if start.zoned == log.zoned else _ZONES
    cover = {hours: _covered(log, spans, start.seconds + 3600 * hours) for hours in zones}
    best = [hours for hours in zones if cover[hours] > 0.9 * max(cover.values())]
    if len(best) > 1:
        raise DriveLeoError(
            f"{name} starts at {date_text(start.seconds)}, which falls within {log.name} in several time "
            f"zones; {_REMEDY}, with your zone, as in {date_text(start.seconds)}+01:00."
        )
    if best and best[0]:
        notify(
            f"{log.name} is taken to be {best[0]:+g} h from {name}'s clock, the one zone in which they meet."
        )
    return start.seconds + 3600 * (best[0] if best else 0)


def _origin(log: Log, first: Footage, spans: Sequence[tuple[float, float]], one_drive: bool) -> float:
    """The log's time at the first recording's first frame."""
    begins, ends = log.track.span
    if log.dated and first.start:
        return _by_date(log, first.start, spans, first.name)
    if log.dated:
        created = None if first.images else first.info.created
        if created and _covered(log, spans, created) > 0.9 * first.last:
            notify(f"{first.name} is taken to start at {_shown(created, log)}, as its header says.")
            return created
        if abs(ends - begins - first.last) > _SAME_LENGTH_SECONDS:
            raise DriveLeoError(
                f"{log.name} has dates, but nothing tells when {first.name} starts; {_REMEDY}. "
                f"If they start together, that is {_shown(begins, log)}."
            )
        notify(f"{first.name} and {log.name} are equally long, and are taken to start together.")
        return begins
    if one_drive and _covered(log, spans, 0):
        return 0.0
    if first.start and _covered(log, spans, first.start.seconds % DAY):
        return first.start.seconds % DAY
    if not one_drive:
        raise DriveLeoError(
            f"{log.name} has no dates, and there are several recordings; name each row's in a column called "
            f"file, or {_REMEDY} of {first.name}."
        )
    return 0.0


def _on_log(log: Log, footage: Sequence[Footage], given: str | float | None) -> dict[str, Synced]:
    one_drive, dated = len({one.drive for one in footage}) == 1, all(one.start for one in footage)
    if not one_drive and not dated:
        undated = next(one.name for one in footage if not one.start)
        raise DriveLeoError(
            f"There are several recordings for {log.name}, and nothing tells when {undated} starts; name "
            "each row's in a column called file, or give a folder with a log named after each."
        )
    starts = [one.start.seconds if one.start and dated else 0.0 for one in footage]
    first, lags = footage[starts.index(min(starts))], [start - min(starts) for start in starts]
    spans = [(lag, lag + one.last) for lag, one in zip(lags, footage, strict=True)]
    origin = _origin(log, first, spans, one_drive) if given is None else _given_start(given)
    if not _covered(log, spans, origin):
        begins, ends = (_shown(time, log) for time in log.track.span)
        raise DriveLeoError(
            f"{log.name} runs from {begins} to {ends}, but {first.name} starts at {_shown(origin, log)}; "
            f"{_REMEDY}."
        )
    gaps = log.track.gaps()
    for one, (start, end) in zip(footage, spans, strict=True):
        shift = origin + start
        if own := [
            f"{a - shift:.1f} to {b - shift:.1f} s" for a, b in gaps if b > shift and a < origin + end
        ]:
            notify(f"{log.name} has {counted(len(own), 'gap')} in {one.name}, left open: {some_of(own)}.")
    return {one.name: Synced(log.track, origin + lag) for one, lag in zip(footage, lags, strict=True)}


def _logs(
    telemetry: Telemetry, footage: Sequence[Footage], names: FootageNames, bad: BadInput
) -> Iterator[tuple[Log, Sequence[Footage]]]:
    """Each log, and the recordings that it is of. One camera's is also that of the others in its car."""
    path, drives = existing(telemetry.path), dict[str, list[Footage]]()
    for one in footage:
        drives.setdefault(one.drive, []).append(one)
    stems = {folded(each.path.stem) for one in footage for each in one.cameras}
    files = [path]
    if path.is_dir():
        files = [
            f for f in list_files(path).files if f.suffix.lower() in _LOG_SUFFIXES and folded(f.stem) in stems
        ]
        if not files:
            raise DriveLeoError(
                f"{path} holds no table or GPX file named after a recording; give the file itself."
            )
    for file in files:
        for name, log in read_logs(file, telemetry.state_columns, bad).items():
            if not (name := name or (file.stem if path.is_dir() else "")):
                yield log, footage
                continue
            with bad.guard(str(file)):
                drive = names.find(name).drive
                if drive in drives:
                    yield log, drives[drive]


def _opens(footage: Footage) -> bool:
    try:
        return bool(footage.stretches)
    except DriveLeoError:
        return False  # It is reported when its turn comes.


def sync(
    telemetry: Telemetry, footage: Sequence[Footage], names: FootageNames, bad: BadInput
) -> dict[str, Synced]:
    """By the recording's name."""
    synced: dict[str, Synced] = {}
    sound = list(filter(_opens, footage))
    for log, own in _logs(telemetry, sound, names, bad) if sound else ():
        if (telemetry.plan or telemetry.command) and not log.track.position:
            raise DriveLeoError(
                f"{log.name} has no positions, which --plan and --command need; give x_m and y_m, latitude "
                "and longitude, or speed_mps and yaw_rate_dps."
            )
        synced |= _on_log(log, own, telemetry.start)
    if lacking := [one.name for one in sound if one.name not in synced]:
        notify(f"{Path(telemetry.path)} has nothing for {some_of(lacking)}.")
    return synced
