"""Workbooks and Parquet files."""

import datetime
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify
from drive_leo.tables.cells import OnBad, TableRow, as_cell, as_text
from drive_leo.tables.columns import HEADER_SEARCH_ROWS, Columns, grid_rows

MAX_WORKBOOK_BYTES = 2 * 1024**3


def _shown(cell: Any) -> str:
    text = as_text(cell.value)
    # A typed 1:23 is stored as an hour and 23 minutes, but is shown, and meant, as typed.
    if isinstance(cell.value, datetime.time | datetime.timedelta):
        return text if "s" in cell.number_format.lower() else text.removesuffix(":00")
    return text


def workbook_rows(columns: Columns, on_bad: OnBad) -> Iterator[TableRow]:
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
        yield from grid_rows(columns, header, enumerate(body, number + 1), "row")


def parquet_rows(columns: Columns, on_bad: OnBad) -> Iterator[TableRow]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(columns.path) as file:
        header = file.schema_arrow.names
        found = {name: header[index] for name, index in columns.locate(header).items()}
        number = 0
        for batch in file.iter_batches(4096, columns=list(found.values()), use_threads=False):
            for values in zip(
                *(map(as_cell, batch[name].to_pylist()) for name in found.values()), strict=True
            ):
                number += 1
                if any(values):
                    yield TableRow(columns.path, number, dict(zip(found, values, strict=True)), "row")
