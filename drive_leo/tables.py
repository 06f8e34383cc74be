"""The one reader of users' tables: CSV, TSV, xlsx, JSONL, JSON and Parquet. Every cell is text."""

import csv
import datetime
import json
import math
import os
import re
import unicodedata
import zipfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import Any, TextIO

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.progress import notify
from drive_leo.storage.files import StrPath

HEADER_SEARCH_ROWS = 50
MAX_WORKBOOK_BYTES = 2 * 1024**3
_SEPARATORS = ",;\t|"
_PROSE = {"question", "answer"}
_FENCE = "```"  # It ends a table that was copied from a chat.
_CLOSING_MARKS = tuple(".?!。？！")

Cell = str | tuple[str, ...]
OnBad = Callable[[DriveLeoError], None]
Forms = Mapping[str, re.Pattern[str]]
IsRecord = Callable[[dict[str, Any]], bool]


class MissingColumn(DriveLeoError):
    """For callers that have a remedy of their own, such as an option that names the `column`."""

    def __init__(self, problem: str, remedy: str, column: str) -> None:
        super().__init__(f"{problem}; {remedy}.")
        self.problem, self.column = problem, column


class _Numeral(str):
    """A number in JSON, as it was typed, so that the id 1.10 is not 1.1."""


def with_numbers(value: Any) -> Any:
    """A value from `iter_records`, with its numbers as numbers."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, _Numeral) else value


class _Nested(str):
    """An object in a cell, as JSON. It is no text for a caller to use."""


@dataclass(slots=True)
class TableRow:
    """`line` counts from 1, as an editor or a spreadsheet does. `cells` has the columns that were found."""

    path: str
    line: int
    cells: dict[str, Cell]
    unit: str = "line"

    @property
    def where(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"

    def __getitem__(self, column: str) -> str:
        """A cell's text, stripped. It is empty for an empty cell or an absent column."""
        cell = self.cells.get(column, "")
        if type(cell) is str:
            return cell
        if len(texts := self.texts(column)) > 1:
            raise DriveLeoError(f"{self.where}: {column} holds a list; give one value.")
        return texts[0] if texts else ""

    def texts(self, column: str) -> tuple[str, ...]:
        """The items of a list cell, or a plain cell as a list of one. An empty cell has none."""
        cell = self.cells.get(column, "")
        texts = cell if isinstance(cell, tuple) else (cell,) if cell else ()
        if _Nested in map(type, texts):
            raise DriveLeoError(f"{self.where}: {column} holds an object, {texts[0][:60]}; give plain text.")
        return texts


def clean_text(text: str) -> str:
    """Strip a text and compose its accents, so that what looks the same is the same."""
    return unicodedata.normalize("NFC", text.strip())


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds, 3), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")


def _text(value: object) -> str:
    if isinstance(value, str):
        return clean_text(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.time):
        return _clock(value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6)
    if isinstance(value, datetime.timedelta):
        return _clock(value.total_seconds())
    if isinstance(value, dict):
        return _Nested(json.dumps(with_numbers(value), ensure_ascii=False, default=str))
    if isinstance(value, list):
        return str(with_numbers(value))
    return clean_text(value.decode()) if isinstance(value, bytes) else str(value)


def _cell(value: object) -> Cell:
    return tuple(map(_text, value)) if isinstance(value, list) else _text(value)


def column_key(name: str) -> str:
    """What counts in a column's name."""
    return re.sub(r"[\W_]+", "", name.casefold())


class _Columns:
    """The columns that a caller wants, and how to find them in a header."""

    def __init__(
        self,
        path: str,
        required: Sequence[str],
        optional: Sequence[str],
        aliases: Mapping[str, Sequence[str]],
        chosen: Mapping[str, str],
    ) -> None:
        self.path, self.chosen = path, chosen
        self.required = list(dict.fromkeys([*required, *chosen]))
        self.say_unused = self.doubles = False
        self.typed: Forms | None = None
        self.header: dict[str, None] = {}
        self.names = {
            column_key(a): name for name, others in aliases.items() if name not in chosen for a in others
        }
        self.exact = {column_key(name): name for name in (*required, *optional) if name not in chosen}
        self.exact |= {column_key(column): name for name, column in chosen.items()}
        self.names |= self.exact

    def fit(self, header: Sequence[str]) -> tuple[bool, int, int, int]:
        """Sorts candidate headers, the likeliest last."""
        keys = {column_key(cell) for cell in header}
        found = {self.names[key] for key in keys if key in self.names}
        return found.issuperset(self.required), len(found), len(keys & self.exact.keys()), len(keys - {""})

    def locate(self, header: Sequence[str], where: str | None = None) -> dict[str, int]:
        where = where or self.path
        self.header.update(dict.fromkeys(header))
        keys = [column_key(cell) for cell in header]
        found: dict[str, int] = {}
        for index, key in enumerate(keys):
            name = self.names.get(key)
            if name is None or (key not in self.exact and column_key(name) in keys):
                continue
            if found.setdefault(name, index) != index and not self.doubles:
                both = f"{header[found[name]]!r} and {header[index]!r}"
                raise DriveLeoError(f"{where} has two columns for {name} ({both}); remove one.")
        if missing := [name for name in self.required if name not in found]:
            seen = ", ".join(repr(cell[:30]) for cell in header[:12] if cell) or "nothing"
            wanted = " or ".join(repr(self.chosen[name]) if name in self.chosen else name for name in missing)
            remedy = (
                "give a column that every row has"
                if missing[0] in self.chosen
                else f"name the columns {', '.join(self.required)}"
            )
            if set(self.header) - set(header):
                remedy = "give it the keys that the other rows have"
            raise MissingColumn(f"{where} has no column named {wanted} (found {seen})", remedy, missing[0])
        if self.say_unused and (
            unused := [c for c in header if column_key(c) and column_key(c) not in self.names]
        ):
            self.say_unused = False
            known = ", ".join(dict.fromkeys(name.split()[0] for name in self.exact.values()))
            notify(f"{self.path}: ignoring {', '.join(map(repr, unused))}; only {known} are read.")
        return found


def _grid_rows(
    columns: _Columns, header: list[str], body: Iterator[tuple[int, list[str]]], unit: str
) -> Iterator[TableRow]:
    found = columns.locate(header)
    names = {name: clean_text(header[index]) for name, index in found.items()}
    for line, values in body:
        cells: dict[str, Cell] = {
            name: clean_text(values[index]) if index < len(values) else "" for name, index in found.items()
        }
        # Files joined end to end repeat their header.
        if any(cells.values()) and cells != names:
            yield TableRow(columns.path, line, cells, unit)


def _cut_sentence(
    values: Sequence[str], prose: Sequence[int], padded: bool, is_value: Callable[[int, str], bool]
) -> str | None:
    """Text that a bare comma seems to have cut in two, in a row that left its last cells out.

    `is_value` says whether a text is plainly one that the column at some place holds.
    """
    spaced = {index for index, value in enumerate(values) if value.startswith(" ") and value.strip()}
    for index in prose:
        text, rest = (*values[index : index + 2], "", "")[:2]
        if text.strip() and not text.rstrip().endswith(_CLOSING_MARKS):
            # Where every cell follows a space, only a late question mark tells.
            all_spaced = padded or spaced - {place + 1 for place in prose}
            doubtful = rest.rstrip().endswith("?") if all_spaced else index + 1 in spaced
            if doubtful and not is_value(index + 1, rest.strip()):
                return f"{text.strip()}, {rest.strip()}"
    return None


def _delimited(columns: _Columns, on_bad: OnBad) -> Iterator[TableRow]:
    with open(columns.path, encoding="utf-8-sig", newline="") as file:
        top = list(islice(file, HEADER_SEARCH_ROWS)) or [""]
        if "\0" in top[0]:
            raise UnicodeError
        candidates = [
            (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []), skipped, separator)
            for skipped, line in enumerate(top, 1)
            for separator in _SEPARATORS
        ]
        header, skipped, separator = max(candidates, key=lambda candidate: columns.fit(candidate[0]))
        padded = f"{separator} " in top[skipped - 1]
        last = max((index for index, cell in enumerate(header) if cell.strip()), default=0)
        # Stray separators can be put back only where a single column could have held them.
        prose = [n for n, key in enumerate(map(column_key, header)) if _PROSE & {key, columns.names.get(key)}]
        typed = columns.typed is not None and separator == ","
        file.seek(0)
        lines = islice(file, skipped, None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)

        @cache
        def unspaced() -> set[tuple[int, str]]:
            with open(columns.path, encoding="utf-8-sig", newline="") as again:
                rows = csv.reader(islice(again, skipped, None), delimiter=separator)
                return {cell for row in rows for cell in enumerate(row) if cell[0] not in prose}

        def is_value(index: int, text: str) -> bool:
            form = (columns.typed or {}).get(columns.names.get(column_key(header[index]), ""))
            return bool(form and form.fullmatch(text)) or (index, text) in unspaced()

        def body() -> Iterator[tuple[int, list[str]]]:
            line = skipped + 1
            try:
                for values in reader:
                    if values == [_FENCE]:
                        values = []
                    if len(values) > len(header):
                        # A cell that begins with a space is the rest of a sentence.
                        split = any(value.startswith(" ") and value.strip() for value in values)
                        while len(values) > last + 1 and not values[-1].strip():
                            values.pop()
                        if prose == [last]:
                            values[last:] = [(separator + " " * padded).join(values[last:])]
                        elif split and prose:
                            values += [""] * (len(header) + 1 - len(values))
                    if len(values) > len(header):
                        problem = f"has {len(values)} cells, but the header has {len(header)}"
                        remedy = f"put quotes around text that holds {separator!r}"
                        on_bad(DriveLeoError(f"{columns.path}, line {line} {problem}; {remedy}."))
                    elif typed and (cut := _cut_sentence(values, prose, padded, is_value)):
                        problem = f"has a comma that divides {cut[:80]!r} between two columns"
                        remedy = "put quotes around it if it is one text, or else end the first as a sentence"
                        on_bad(DriveLeoError(f"{columns.path}, line {line} {problem}; {remedy}."))
                    else:
                        yield line, values
                    line = skipped + reader.line_num + 1
            except csv.Error as error:
                raise DriveLeoError(
                    f"{columns.path}, line {line} has an unmatched quote or an overlong cell ({error}); "
                    'put the whole cell in quotes, and write a quote inside it as "".'
                ) from None

        yield from _grid_rows(columns, header, body(), "line")


def _shown(cell: Any) -> str:
    text = _text(cell.value)
    # A typed 1:23 is stored as an hour and 23 minutes, but is shown, and meant, as typed.
    if isinstance(cell.value, datetime.time | datetime.timedelta):
        return text if "s" in cell.number_format.lower() else text.removesuffix(":00")
    return text


def _workbook(columns: _Columns, on_bad: OnBad) -> Iterator[TableRow]:
    import openpyxl

    with zipfile.ZipFile(columns.path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise DriveLeoError(f"{columns.path} unpacks to over 2 GiB; save it as CSV or Parquet.")
    with closing(openpyxl.load_workbook(columns.path, read_only=True, data_only=True)) as book:
        headers = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs store a wrong size, which would hide rows.
            top = [list(map(_shown, row)) for row in sheet.iter_rows(max_row=HEADER_SEARCH_ROWS)]
            number, header = max(enumerate(top or [[]], 1), key=lambda row: columns.fit(row[1]))
            headers.append((sheet, number, header))
        usable = [entry for entry in headers if columns.fit(entry[2])[0]]
        sheet, number, header = (usable or headers)[0]
        if len(usable) > 1:
            notify(
                f"{columns.path} has {len(usable)} sheets with such a table; reading {sheet.title!r} only."
            )
        body = (list(map(_shown, row)) for row in sheet.iter_rows(min_row=number + 1))
        yield from _grid_rows(columns, header, enumerate(body, number + 1), "row")


def _record_row(columns: _Columns, record: object, line: int, unit: str) -> TableRow:
    where = f"{columns.path}, {unit} {line}"
    if isinstance(record, list):
        raise DriveLeoError(f"{where} is an array with no header to fit; give one object a row.")
    if not isinstance(record, dict):
        raise DriveLeoError(f"{where} is not a JSON object; give one object a row.")
    values = list(record.values())
    cells = {name: _cell(values[index]) for name, index in columns.locate(list(record), where).items()}
    return TableRow(columns.path, line, cells, unit)


def _loads(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_int=_Numeral, parse_float=_Numeral)
    except ValueError as error:
        raise DriveLeoError(f"{where} is not valid JSON ({error}); mend it.") from None


def _inner_lists(whole: dict[str, Any]) -> Iterator[list[Any]]:
    for value in whole.values():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield value
        elif isinstance(value, dict):
            yield from _inner_lists(value)


def _items(file: TextIO, path: str, is_record: IsRecord) -> list[Any] | None:
    """The records of a file that is one JSON value, or None if it has one a line."""
    first, second = (*islice(filter(None, map(str.strip, file)), 2), "", "")[:2]
    file.seek(0)
    by_line = (
        not first
        or path.lower().endswith((".jsonl", ".ndjson"))
        or (first.endswith("}") and second[:1] == "{")
    )
    if first.endswith("]") and second[:1] == "[" if first.startswith("[") else by_line:
        return None
    whole = _loads(file.read(), path)
    if isinstance(whole, dict) and not is_record(whole):
        lists = list(_inner_lists(whole))
        lists = [one for one in lists if is_record(one[0])] or lists
        whole = lists[0] if len(lists) == 1 else whole
    return whole if isinstance(whole, list) else [whole]


def iter_records(
    path: StrPath, on_bad: OnBad, is_record: IsRecord = lambda _: True
) -> Iterator[tuple[str, int, Any]]:
    """The items of a JSON list or the lines of a JSONL file, each after its unit and number.

    A lone object that `is_record` rejects stands for the one list of records in it, such as its `results`.
    """
    with open(path, encoding="utf-8-sig") as file:
        try:
            items = _items(file, os.fspath(path), is_record)
            for number, entry in enumerate(file if items is None else items, 1):
                try:
                    if items is not None:
                        yield "item", number, entry
                    elif entry.strip():
                        yield "line", number, _loads(entry, f"{path}, line {number}")
                except DriveLeoError as error:
                    on_bad(error)
        except UnicodeError:
            raise DriveLeoError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def _under_header(records: Iterator[tuple[str, int, Any]]) -> Iterator[tuple[str, int, Any]]:
    """Rows may be arrays, of which the first names the columns."""
    first = list(islice(records, 1))
    header = first[0][2] if first else None
    if not (isinstance(header, list) and all(type(name) is str for name in header)):
        yield from chain(first, records)
        return
    for unit, number, row in records:
        fits = isinstance(row, list) and len(row) == len(header)
        yield unit, number, dict(zip(header, row, strict=True)) if fits else row


def _json(columns: _Columns, on_bad: OnBad) -> Iterator[TableRow]:
    def is_row(record: dict[str, Any]) -> bool:
        whole, found, *_ = columns.fit(list(record))
        return whole if columns.required else found > 1

    for unit, number, record in _under_header(iter_records(columns.path, on_bad, is_row)):
        try:
            yield _record_row(columns, record, number, unit)
        except DriveLeoError as error:
            on_bad(error)


def _parquet(columns: _Columns, on_bad: OnBad) -> Iterator[TableRow]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(columns.path) as file:
        header = file.schema_arrow.names
        found = {name: header[index] for name, index in columns.locate(header).items()}
        number = 0
        for batch in file.iter_batches(4096, columns=list(found.values()), use_threads=False):
            for values in zip(*(map(_cell, batch[name].to_pylist()) for name in found.values()), strict=True):
                number += 1
                if any(values):
                    yield TableRow(columns.path, number, dict(zip(found, values, strict=True)), "row")


_READERS = {
    ".xlsx": _workbook,
    ".xlsm": _workbook,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".pq": _parquet,
}


def _raise(error: DriveLeoError) -> None:
    raise error


def _rows(columns: _Columns, on_bad: OnBad) -> Generator[TableRow, None, None]:
    path = columns.path
    suffix = os.path.splitext(path)[1].lower()
    formats = "give a CSV, TSV, xlsx, JSONL or Parquet file"
    if not os.path.isfile(path):
        raise DriveLeoError(
            f"{path} {'is a folder' if os.path.isdir(path) else 'does not exist'}; {formats}."
        )
    if suffix in (".xls", ".ods", ".numbers"):
        raise DriveLeoError(f"{path}: {suffix} files are not read; save it as xlsx or CSV.")
    try:
        yield from _READERS.get(suffix, _delimited)(columns, on_bad)
    except UnicodeError:
        raise DriveLeoError(f"{path} is not UTF-8 text; save it as UTF-8 (in Excel, CSV UTF-8).") from None
    except (ValueError, KeyError, SyntaxError, OSError, csv.Error, zipfile.BadZipFile) as error:
        raise DriveLeoError(f"{path} is not a readable table ({first_line(error)}); {formats}.") from None


def iter_table(
    path: StrPath,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    aliases: Mapping[str, Sequence[str]] | None = None,
    chosen: Mapping[str, str] | None = None,
    on_bad: OnBad = _raise,
    say_unused: bool = False,
    typed: Forms | None = None,
    doubles: bool = False,
) -> Iterator[TableRow]:
    """Yield the rows that are not empty, with the wanted columns under the names given here.

    Letter case, spaces and punctuation in the header don't matter; `aliases` gives a column's other
    names, and `chosen` the one column to read under a name, whatever else the table has.
    `on_bad` gets each row that can't be split into cells, and by default raises.
    `say_unused` is for tables in which a misnamed optional column would change the result, and `typed`
    for those that people type, where a bare comma can fill a cell that was left out: it has the form of
    columns' cells that can't be the rest of a sentence. With `doubles`, the first of two columns of one
    name is read.
    """
    columns = _Columns(os.fspath(path), required, optional, aliases or {}, chosen or {})
    columns.say_unused, columns.typed, columns.doubles = say_unused, typed, doubles
    return _rows(columns, on_bad)


def table_header(path: StrPath, likely: Sequence[str]) -> list[str]:
    """The columns' names as written: the row with most of the `likely` names, or every JSON row's keys."""
    columns = _Columns(os.fspath(path), (), likely, {}, {})
    is_json = _READERS.get(os.path.splitext(path)[1].lower()) is _json
    with closing(_rows(columns, lambda _: None)) as rows:
        deque(rows if is_json else islice(rows, 1), maxlen=0)
    return [name for name in map(clean_text, columns.header) if name]
