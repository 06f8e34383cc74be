"""The one reader of users' tables: CSV, TSV, xlsx, JSONL, JSON and Parquet. Every cell is text."""

import csv
import os
import zipfile
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.storage.files import StrPath
from drive_leo.tables.binary import parquet_rows, workbook_rows
from drive_leo.tables.cells import Cell, OnBad, TableRow, clean_text, with_numbers
from drive_leo.tables.columns import Columns, Forms, MissingColumn, column_key
from drive_leo.tables.delimited import delimited_rows
from drive_leo.tables.records import iter_records, json_rows

__all__ = [
    "Cell",
    "MissingColumn",
    "TableRow",
    "clean_text",
    "column_key",
    "iter_records",
    "iter_table",
    "table_header",
    "with_numbers",
]

_READERS = {
    ".xlsx": workbook_rows,
    ".xlsm": workbook_rows,
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".json": json_rows,
    ".parquet": parquet_rows,
    ".pq": parquet_rows,
}


def _raise(error: DriveLeoError) -> None:
    raise error


def _rows(columns: Columns, on_bad: OnBad) -> Generator[TableRow, None, None]:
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
        yield from _READERS.get(suffix, delimited_rows)(columns, on_bad)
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
    columns = Columns(os.fspath(path), required, optional, aliases or {}, chosen or {})
    columns.say_unused, columns.typed, columns.doubles = say_unused, typed, doubles
    return _rows(columns, on_bad)


def table_header(path: StrPath, likely: Sequence[str]) -> list[str]:
    """The columns' names as written: the row with most of the `likely` names, or every JSON row's keys."""
    columns = Columns(os.fspath(path), (), likely, {}, {})
    is_json = _READERS.get(os.path.splitext(path)[1].lower()) is json_rows
    with closing(_rows(columns, lambda _: None)) as rows:
        deque(rows if is_json else islice(rows, 1), maxlen=0)
    return [name for name in map(clean_text, columns.header) if name]
