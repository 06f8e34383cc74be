"""The rows of any file of answers, whether it is a table or JSON in one of its many shapes."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.columns import LAST_TURN, LIKELY, is_known, is_role, spaced
from drive_leo.evaluation.answers.prompts import in_conversation, is_conversation
from drive_leo.tables import iter_records, iter_table, table_header

Record = dict[str, Any]
_JSON = (".json", ".jsonl", ".ndjson")


def _raise(error: DriveLeoError) -> None:
    raise error


def _is_row(record: Record) -> bool:
    """An object that holds lists of rows is no row, whatever else it has."""
    nested = (v for v in record.values() if isinstance(v, list) and v and isinstance(v[0], dict))
    return any(map(is_known, record)) and not any(
        any(map(is_known, rows[0])) and not is_conversation(rows) for rows in nested
    )


def _is_case(value: Any) -> bool:
    """Whether it is an object that holds an answer beside a question or a reference."""
    if not (isinstance(value, dict) and _is_row(value)):
        return False
    plain = [name for name, inner in value.items() if not isinstance(inner, dict)]
    known = [name for name in plain if is_known(name) or name == "A"]
    return bool(known) and len(known) + any(is_role(name, "question", "prompt") for name in plain) > 1


def _cases(value: Any, around: Record) -> Iterator[Any]:
    """Rows at any depth, with the scenes and kinds that they are grouped under. None beside one is lost."""
    if isinstance(value, list) and any(map(_is_case, value)):
        yield from (around | row if isinstance(row, dict) else row for row in value)
    elif isinstance(value, list):
        yield from (row for item in value for row in _cases(item, around))
    elif isinstance(value, dict) and any(map(_is_case, value.values())):
        rows = ((key, row) for key, row in value.items() if isinstance(row, dict) and _is_row(row))
        yield from (around | {"id": key} | row for key, row in rows)
    elif isinstance(value, dict):
        around = around | {k: v for k, v in value.items() if is_role(k, "segment", "scene", "pictures")}
        in_groups = len(value) > 1 and all(isinstance(inner, list) for inner in value.values())
        for key, inner in value.items():
            named = {"scene": key} if re.search(r"\d", key) else {"category": key} if in_groups else {}
            yield from _cases(inner, named | around)


def _unpacked(whole: Record) -> list[Any]:
    """The rows of a file that is one object: by column, in groups, or each under its id."""
    values = list(whole.values())
    if any(map(is_known, whole)):
        if all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
            return [
                {"index": key} | {name: column[key] for name, column in whole.items()} for key in values[0]
            ]
        lists = {name: v for name, v in whole.items() if isinstance(v, list)}
        if (
            len(lists) > 1
            and len(set(map(len, lists.values()))) == 1
            and all(name in lists for name in whole if is_known(name))
        ):
            return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if not _is_case(whole) and (cases := list(_cases(whole, {}))):
        return cases
    if values and all(isinstance(v, list) and all(isinstance(row, dict) for row in v) for v in values):
        return [row for rows in values for row in rows]
    if any(map(is_known, whole)):
        return [whole]
    return [{"id": name} | (v if isinstance(v, dict) else {"answer": v}) for name, v in whole.items()]


def _flattened(record: Record) -> Record:
    """With its objects' keys as "doc.question", and the reply that its conversation ends on."""
    for name, value in [item for item in record.items() if isinstance(item[1], dict | list)]:
        if isinstance(value, dict):
            record.update((f"{name}.{key}", inner) for key, inner in value.items())
        elif is_conversation(value):
            record[name] = asked = in_conversation(value)
            record[LAST_TURN] = asked.reply
    if isinstance(record.get("instruction"), str) and isinstance(more := record.get("input"), str):
        record["instruction"] += f"\n{more}"  # Alpaca's layout, which has the question in either.
    if "doc_id" in record and (key := f"doc.{record.get('target') or 'answer'}") in record:
        record["target"] = record[key]  # Some of lmms-eval's tasks log no target, or only its key.
    return record


def _opens_as_list(path: str) -> bool:
    with open(path, encoding="utf-8-sig") as file:
        return file.read(100).lstrip().startswith("[")


def _records(path: str, limit: int | None) -> list[tuple[str, int, Any]]:
    records = list(islice(iter_records(path, _raise, _is_row), limit))
    if not records or not isinstance(first := records[0][2], dict):
        return records
    if len(records) == 1 and records[0][0] == "item" and not _opens_as_list(path):
        return [("item", number, row) for number, row in enumerate(_unpacked(first), 1)]
    if not _is_row(first) and any(isinstance(v, list) and any(map(_is_case, v)) for v in first.values()):
        return [(unit, number, row) for unit, number, record in records for row in _cases(record, {})]
    # A script may end on a line of its totals.
    last = records[-1][2]
    return records[:-1] if isinstance(last, dict) and first and first.keys().isdisjoint(last) else records


class Sheet:
    """`header` has the names as written, without JSON's keys that are null on every row."""

    def __init__(self, path: str, limit: int | None = None) -> None:
        self.path, self._limit = path, limit
        self._records: list[tuple[str, int, Record]] | None = None
        if os.path.splitext(path)[1].lower() not in _JSON or not os.path.isfile(path):
            self.header = table_header(path, LIKELY)
            return
        records = _records(path, limit)
        filled: dict[str, None] = {}
        for unit, number, record in records:
            if not isinstance(record, dict):
                raise DriveLeoError(f"{path}, {unit} {number} is not a JSON object; give one object a row.")
            filled.update(
                (name, None) for name, value in _flattened(record).items() if value not in (None, [])
            )
        if not any(record.get(LAST_TURN) for _, _, record in records):
            filled.pop(LAST_TURN, None)
        self._records, self.header = records, list(filled)

    def rows(self, answer: str, others: Sequence[str]) -> Iterator[tuple[str, Record]]:
        """Where each row is, and at least those of its cells."""
        if self._records is None:
            # Under this name, the reader mends an answer's unquoted commas.
            names = {"answer": answer} | {
                f"column{n}": name for n, name in enumerate(others) if name != answer
            }
            names = {"question" if spaced(name) == "question" else key: name for key, name in names.items()}
            for row in islice(iter_table(self.path, (), chosen=names), self._limit):
                yield f"{row.unit} {row.line}", {names[key]: cell for key, cell in row.cells.items()}
            return
        for unit, number, record in self._records:
            if record and answer not in record:
                raise DriveLeoError(
                    f"{self.path}, {unit} {number} has no column named {answer!r}; give it the keys that the "
                    "other rows have."
                )
            if record:
                yield f"{unit} {number}", record
