"""Finding the columns that a caller wants in a header."""

import re
from collections.abc import Iterator, Mapping, Sequence

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify
from drive_leo.tables.cells import Cell, TableRow, clean_text

HEADER_SEARCH_ROWS = 50

Forms = Mapping[str, re.Pattern[str]]


class MissingColumn(DriveLeoError):
    """For callers that have a remedy of their own, such as an option that names the `column`."""

    def __init__(self, problem: str, remedy: str, column: str) -> None:
        super().__init__(f"{problem}; {remedy}.")
        self.problem, self.column = problem, column


def column_key(name: str) -> str:
    """What counts in a column's name."""
    return re.sub(r"[\W_]+", "", name.casefold())


class Columns:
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


def grid_rows(
    columns: Columns, header: list[str], body: Iterator[tuple[int, list[str]]], unit: str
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
