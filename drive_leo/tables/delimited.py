"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice

from drive_leo.errors import DriveLeoError
from drive_leo.tables.cells import OnBad, TableRow
from drive_leo.tables.columns import HEADER_SEARCH_ROWS, Columns, column_key, grid_rows

_SEPARATORS = ",;\t|"
_PROSE = {"question", "answer"}
_FENCE = "```"  # It ends a table that was copied from a chat.
_CLOSING_MARKS = tuple(".?!。？！")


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


def delimited_rows(columns: Columns, on_bad: OnBad) -> Iterator[TableRow]:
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

        yield from grid_rows(columns, header, body(), "line")
