"""Reading a log of the car's motion: a table, or a GPX track."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify, track
from drive_leo.storage.files import read_json
from drive_leo.tables import TableRow, iter_table, table_header

from ..common.clocks import DAY, parse_date_time, parse_time, unix_seconds
from ..common.paths import some_of
from ..common.results import BadInput
from ..common.states import state_key, state_value
from .conventions import SECONDS, TIME_NAMES, Column, Meaning, is_control, make_track, meaning
from .track import Series, Track

_NOT_KNOWN = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_LIKELY = [name + unit for name in TIME_NAMES for unit in ("", *SECONDS)]
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+")
_DECIMAL_COMMA = re.compile(r"[-+]?[\d. ]*\d,\d+(?:[eE][-+]?\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?[\d, ]*\d\.\d+(?:[eE][-+]?\d+)?")
_DEGREES = re.compile(r"""([\d.]+) ?(?:°|deg)? ?(?:([\d.]+)' ?)?(?:([\d.]+)" ?)?([NESW])""")
_GPX_KEYS = ("time", "lat", "lon", "speed")
_JITTER_SECONDS = 0.5


@dataclass(frozen=True)
class Log:
    """Its times are Unix times if it is `dated`. They are known to be UTC only if it is `zoned`."""

    name: str
    track: Track
    dated: bool
    zoned: bool


def _number_reader(rows: Sequence[TableRow], names: Sequence[str]) -> Callable[[str], float]:
    """A comma is the decimal mark or marks thousands, in all of a table alike."""
    cells = [row[name] for row in rows for name in names if "," in row[name]]
    comma = any(_DECIMAL_COMMA.fullmatch(cell) and not _MAY_BE_THOUSANDS.fullmatch(cell) for cell in cells)
    point = not cells or any(_DECIMAL_POINT.fullmatch(row[name]) for row in rows for name in names)

    def number(cell: str) -> float:
        text = cell.replace("−", "-").replace("\u00a0", "").replace("\u202f", "")
        if "," in text and comma == point and _MAY_BE_THOUSANDS.fullmatch(text):
            raise DriveLeoError(f"{cell!r} could hold thousands or a fraction; write it with no comma.")
        if comma and _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
        elif _MAY_BE_THOUSANDS.fullmatch(text.partition(".")[0]):
            text = text.replace(",", "")
        try:
            if angle := _DEGREES.fullmatch(text):
                degrees = sum(float(part or 0) / 60**place for place, part in enumerate(angle.groups()[:3]))
                return -degrees if angle[4] in "SW" else degrees
            value = float(text)
        except ValueError:
            value = math.inf
        if not math.isfinite(value):
            raise DriveLeoError(f"{cell[:40]!r} is not a number; mend it, or leave the cell empty.")
        return value

    return number


def _time(cell: str, scale: float | None, number: Callable[[str], float]) -> tuple[float, bool]:
    """In seconds, and whether they are known to count in UTC."""
    if ":" not in cell:
        value = number(cell)
        seconds = value * scale if scale else unix_seconds(value) or value
        return seconds, bool(unix_seconds(seconds))
    return parse_date_time(cell) or (parse_time(cell), False)


def _in_order(times: list[float], rows: Sequence[TableRow]) -> Any:
    """The places of the samples, in time order. Sorting would shuffle two drives that each start at 0."""
    steps = np.diff(times)
    if (back := np.flatnonzero(steps < -_JITTER_SECONDS)).size and (steps > 0).any():
        raise DriveLeoError(
            f"{rows[back[0] + 1].where}: the time goes back by {-steps[back[0]]:g} s; sort the rows by time "
            "or, if they are of several recordings, name each row's in a column called file."
        )
    return np.argsort(times, kind="stable")


def _log(
    name: str,
    rows: Sequence[TableRow],
    known: dict[str, tuple[str, Meaning]],
    extra: Sequence[str],
    bad: BadInput,
) -> Log:
    """`known` has the column for each quantity, and `extra` those that the state takes as they are."""
    clock, (_, unit) = known["time"]
    measured = {quantity: known[quantity] for quantity in known if quantity not in ("time", "date", "file")}
    names = [column for column, _ in measured.values()]
    # Some loggers follow the header with rows of units and sources.
    rows = list(dropwhile(lambda row: not re.search(r"\d", row[clock]), rows))
    number, zoned = _number_reader(rows, [clock, *names]), False
    times, kept, numbers = list[float](), list[TableRow](), list[list[float]]()
    for row in track(rows, f"Reading {Path(name).name}", "row"):
        try:
            day = f"{row[known['date'][0]]} " if "date" in known and known["date"][0] != clock else ""
            day = day if re.match(r"\d\d?:", row[clock]) else ""
            time, zoned = _time(f"{day}{row[clock]}".strip(), unit, number)
            numbers.append([math.nan if row[n].casefold() in _NOT_KNOWN else number(row[n]) for n in names])
        except DriveLeoError as error:
            bad(error, row.where)
            continue
        if times and ":" in row[clock] and time < DAY and times[-1] > max(DAY - 60, time + DAY / 2):
            time += DAY  # A time of day, past midnight.
        times.append(time)
        kept.append(row)
    if len(kept) < 2:
        raise DriveLeoError(f"{name} has fewer than two samples with a time; give a log of the drive.")
    order = _in_order(times, kept)
    seconds, table = np.array(times)[order], np.array(numbers).reshape(len(kept), len(names))[order]

    for quantity, values in zip(measured, table.T, strict=True):
        if quantity in ("speed", "heading") and (values[values < 0] == -1).all():
            values[values < 0] = math.nan  # As phones write what they don't know.

    def series(values: Any, given: Any) -> Series:
        """Of samples that share a time, as they do under a coarse clock, the later ones came after it."""
        own, first = np.unique(seconds[given], return_index=True)
        return Series(own, values[given][first])

    columns = {
        quantity: Column(column, series(values, ~np.isnan(values)), scale)
        for (quantity, (column, (_, scale))), values in zip(measured.items(), table.T, strict=True)
        if not np.isnan(values).all()
    }
    others = {}
    for column in extra:
        cells = [kept[place][column] for place in order]
        if any(given := [cell.casefold() not in _NOT_KNOWN - {"none"} for cell in cells]):
            others[state_key(column)] = series(
                np.array(list(map(state_value, cells)), object), np.array(given)
            )
    return Log(name, make_track(columns, others, name), bool(unix_seconds(seconds[0])), zoned)


def _gpx_points(path: Path) -> Iterator[TableRow]:
    try:
        points = (point for _, point in ElementTree.iterparse(path) if point.tag.endswith("trkpt"))
        for number, point in enumerate(points, 1):
            inner = {part.tag.rpartition("}")[2]: (part.text or "").strip() for part in point.iter()}
            if not inner.get("time"):
                raise DriveLeoError(f"{path}, point {number} has no time; give a track that was recorded.")
            if inner.get("fix") != "none":
                yield TableRow(str(path), number, {**inner, **point.attrib}, "point")
            point.clear()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DriveLeoError(f"{path} is not a readable GPX file ({error}); export it again.") from None


def _sensor_rows(path: Path) -> list[TableRow]:
    """Of a JSON object with a list for each sensor, as BDD100K has, the one that tells most."""
    with path.open("rb") as file:
        by_line = file.readline().strip().endswith(b"}") and bool(file.read(100).strip())
    whole = None if by_line else read_json(path)
    inner = whole.values() if isinstance(whole, dict) else ()
    lists = [one for one in inner if isinstance(one, list) and one and all(type(r) is dict for r in one)]
    records = max(
        lists, key=lambda one: sum(bool(meaning(key)) for key in {*one[0]} - {"x", "y"}), default=[]
    )
    return [
        TableRow(str(path), number, {key: str(value) for key, value in record.items()}, "item")
        for number, record in enumerate(records, 1)
    ]


def read_logs(path: Path, state_columns: Sequence[str], bad: BadInput) -> dict[str, Log]:
    """By the recording that their rows name, which is "" where they name none."""
    is_gpx = path.suffix.lower() == ".gpx"
    listed = _sensor_rows(path) if path.suffix.lower() == ".json" else []
    header = list(_GPX_KEYS if is_gpx else listed[0].cells if listed else table_header(path, _LIKELY))
    known: dict[str, tuple[str, Meaning]] = {}
    for column in header:
        if found := meaning(column):
            known.setdefault(found.quantity, (column, found))
    if "date" in known:
        known.setdefault("time", known["date"])
    if re.search(r"\$G[A-Z]{4}", "".join(header[:1])):
        raise DriveLeoError(f"{path} is an NMEA log; make a GPX track of it, as GPSBabel does.")
    if "time" not in known:
        raise DriveLeoError(
            f"{path} has no column of times (found {some_of(header, 12) or 'none'}); name it time."
        )
    by_key = {state_key(column): column for column in header}
    if absent := [name for name in state_columns if state_key(name) not in by_key and not is_gpx]:
        raise DriveLeoError(f"{path} has no column named {absent[0]!r} (found {some_of(header, 12)}).")
    asked = [by_key.get(state_key(name), name) for name in state_columns]
    extra = list(dict.fromkeys([*filter(is_control, header), *asked]))
    used = list(dict.fromkeys([*(column for column, _ in known.values()), *extra]))
    if unused := [column for column in header if column not in used]:
        notify(
            f"{path}: ignoring {some_of(list(map(repr, unused)), 12)}; --state-column adds one to the state."
        )
    rows: dict[str, list[TableRow]] = {}
    table = listed or iter_table(path, [known["time"][0]], used, on_bad=bad, doubles=True)
    for row in _gpx_points(path) if is_gpx else table:
        rows.setdefault(row[known["file"][0]] if "file" in known else "", []).append(row)
    if all(len(own) == 1 for own in rows.values()):  # It names each row's frame, and no recording.
        rows = {"": sorted((row for own in rows.values() for row in own), key=lambda row: row.line)}
    return {
        file: _log(str(path), own, known, extra, bad)
        for file, own in (rows or {"": list[TableRow]()}).items()
    }
