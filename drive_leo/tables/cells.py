"""A table's rows and cells. Whatever a file stores, a cell is text."""

import datetime
import json
import math
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from drive_leo.errors import DriveLeoError

Cell = str | tuple[str, ...]
OnBad = Callable[[DriveLeoError], None]


class Numeral(str):
    """A number in JSON, as it was typed, so that the id 1.10 is not 1.1."""


def with_numbers(value: Any) -> Any:
    """A value from `iter_records`, with its numbers as numbers."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, Numeral) else value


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


def as_text(value: object) -> str:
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


def as_cell(value: object) -> Cell:
    return tuple(map(as_text, value)) if isinstance(value, list) else as_text(value)
