"""JSON and JSONL, as records or as a table's rows."""

import json
import os
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from drive_leo.errors import DriveLeoError
from drive_leo.storage.files import StrPath
from drive_leo.tables.cells import Numeral, OnBad, TableRow, as_cell
from drive_leo.tables.columns import Columns

IsRecord = Callable[[dict[str, Any]], bool]


def _record_row(columns: Columns, record: object, line: int, unit: str) -> TableRow:
    where = f"{columns.path}, {unit} {line}"
    if isinstance(record, list):
        raise DriveLeoError(f"{where} is an array with no header to fit; give one object a row.")
    if not isinstance(record, dict):
        raise DriveLeoError(f"{where} is not a JSON object; give one object a row.")
    values = list(record.values())
    cells = {name: as_cell(values[index]) for name, index in columns.locate(list(record), where).items()}
    return TableRow(columns.path, line, cells, unit)


def _loads(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_int=Numeral, parse_float=Numeral)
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


def json_rows(columns: Columns, on_bad: OnBad) -> Iterator[TableRow]:
    def is_row(record: dict[str, Any]) -> bool:
        whole, found, *_ = columns.fit(list(record))
        return whole if columns.required else found > 1

    for unit, number, record in _under_header(iter_records(columns.path, on_bad, is_row)):
        try:
            yield _record_row(columns, record, number, unit)
        except DriveLeoError as error:
            on_bad(error)
