"""A user's own table of questions: its columns, and the question that each row holds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from string import ascii_uppercase

from drive_leo.boxes import NUMBER
from drive_leo.errors import DriveLeoError
from drive_leo.media.video import VIDEO_SUFFIXES
from drive_leo.scenes import Question
from drive_leo.storage.files import StrPath
from drive_leo.tables import Cell, TableRow, column_key, iter_table, table_header

from .clocks import parse_time
from .paths import IMAGE_SUFFIXES, plain_spaces
from .questions import check_question, given_answers, taken_apart
from .results import BadInput
from .states import literal

COLUMN_ALIASES: dict[str, Sequence[str]] = {
    "question": ("questions", "q", "prompt"),
    "file": ("video", "recording", "filename", "path", "clip", "video file", "video path", "video name"),
    "time": ("time (s)", "time (sec)", "time (seconds)", "time (mm:ss)", "seconds", "timestamp", "at", "t"),
    "answer": ("answers", "a", "reference", "ground truth"),
    "id": ("question_id",),
    "reasoning": ("reasoning_content", "thinking", "chain of thought", "cot"),
    "options": ("choices",),
}
SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
SPLITS |= {"dev": "val", "test": "test"}
_OF_A_QUESTION = ("answer", "id", "category", "reasoning", "options")
_OTHER_ANSWERS = ("correct answer", "right answer", "solution")
_RIGHT_OPTION = ("correct", "correct option", "correct choice", "answer key", "key", "label", "gt", "right")
_OPTION = re.compile(r"(option|choice|answer|)([a-j]|\d)")
_FILE = re.compile(rf".*(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES + VIDEO_SUFFIXES))})", re.IGNORECASE)
# Cells that can't be the rest of a sentence.
_FORMS = dict.fromkeys(("file", "media", "video"), _FILE) | {
    "split": re.compile("|".join(SPLITS), re.IGNORECASE),
    "time": re.compile(r"\d+[:.][\d:.]+"),
}
_PEEKED_ROWS = 200


@dataclass(frozen=True)
class AskedRow:
    """`file` is empty, and `time` is None, where the row leaves them open."""

    where: str
    file: str
    time: float | None
    question: Question


def _option_columns(header: Sequence[str]) -> list[str]:
    """Those that go A, B and so on, or option 1, option 2. A column `A` alone holds the answer."""
    families: dict[str, dict[str, str]] = {}
    for column in header:
        if found := _OPTION.fullmatch(column_key(column)):
            families.setdefault(found[1], {})[found[2]] = column
    for word, columns in families.items():
        # answer1 and answer2 are two references.
        for marks in ("abcdefghij", *["0123456789", "123456789"] * (word in ("option", "choice"))):
            if {*marks[:2]} <= columns.keys():
                return [columns[mark] for mark in marks if mark in columns]
    return []


def _references(row: TableRow) -> Sequence[str]:
    """A list holds several, unless it is a path or a box."""
    texts = row.texts("answer")
    if len(texts) < 2:
        return texts
    corners = [float(text) for text in texts if re.fullmatch(NUMBER, text)]
    is_box = len(corners) == len(texts) == 4 and corners[0] < corners[2] and corners[1] < corners[3]
    return [f"[{', '.join(texts)}]"] if is_box or all(text.startswith("[") for text in texts) else texts


class QuestionTable:
    """`aliases` are the caller's own optional columns, and `chosen` the user's names for any column.

    `others` are more names that the header is known to hold.
    """

    def __init__(
        self,
        path: StrPath,
        aliases: Mapping[str, Sequence[str]],
        chosen: Mapping[str, str],
        others: Sequence[str] = (),
    ) -> None:
        self._path, self.chosen = path, dict(chosen)
        self.aliases = {name: COLUMN_ALIASES.get(name, ()) for name in ("question", *_OF_A_QUESTION)} | dict(
            aliases
        )
        likely = [
            *self.aliases,
            *chosen.values(),
            *others,
            *(alias for own in self.aliases.values() for alias in own),
        ]
        self.header = table_header(path, likely)
        self._options = _option_columns(self.unchosen())
        self.chosen |= {
            f"option {mark}": name for mark, name in zip(ascii_uppercase, self._options, strict=False)
        }
        self._has_options = bool(self._options or self.column("options"))
        if not self.column("answer"):
            guesses = _OTHER_ANSWERS + _RIGHT_OPTION * self._has_options
            self.aliases["answer"] = [name for name in guesses if self._find([name])][:1]
        self._numbers: dict[str, int] = {}
        self._first_number: int | None = None

    def unchosen(self) -> list[str]:
        taken = set(map(column_key, self.chosen.values()))
        return [column for column in self.header if column_key(column) not in taken]

    def _find(self, names: Sequence[str]) -> str | None:
        keys = set(map(column_key, names))
        return next((column for column in self.unchosen() if column_key(column) in keys), None)

    def column(self, name: str) -> str | None:
        """The one that is read under this name."""
        return self.chosen.get(name) or (
            self._find([name, *self.aliases[name]]) if name in self.aliases else None
        )

    def first_cells(self) -> dict[str, Cell]:
        """Each column's first that is filled, by which its kind is told."""
        keys = list(map(column_key, self.header))
        single = [name for name, key in zip(self.header, keys, strict=True) if key and keys.count(key) == 1]
        cells: dict[str, Cell] = {}
        with suppress(DriveLeoError):  # It is reported when the rows are read.
            for row in islice(iter_table(self._path, (), single, on_bad=lambda _: None), _PEEKED_ROWS):
                cells = {name: cell for name, cell in row.cells.items() if cell} | cells
        return cells

    def rows(self, bad: BadInput) -> Iterator[TableRow]:
        rows = iter_table(
            self._path,
            ["question"],
            list(self.aliases),
            aliases=self.aliases,
            chosen=self.chosen,
            on_bad=bad,
            say_unused=True,
            typed=_FORMS,
        )
        if not self._has_options:
            return rows
        self._first_number = self._counts_from(listed := list(rows))
        return iter(listed)

    def _listed(self, row: TableRow) -> list[str]:
        """The row's options, of which some may be empty."""
        if self._options:
            return [row[f"option {mark}"] for mark in ascii_uppercase[: len(self._options)]]
        cell = literal(row.cells.get("options", ""))
        cell = list(cell.values()) if isinstance(cell, dict) else cell
        return list(map(str, re.split(r"\s*[\n|;]\s*", cell) if isinstance(cell, str) else cell))

    def _counts_from(self, rows: Sequence[TableRow]) -> int | None:
        """Whether an answer that is a number counts the options from 0 or from 1, if the table tells."""
        if self._options and (mark := column_key(self._options[0])[-1]).isdigit():
            return int(mark)
        pairs = ((row.cells.get("answer"), self._listed(row)) for row in rows)
        numbers = [(int(cell), own) for cell, own in pairs if isinstance(cell, str) and cell.isdecimal()]
        starts = [n for n in (0, 1) if all(0 <= number - n < len(own) for number, own in numbers)]
        return starts[0] if len(starts) == 1 else None

    def _letter(self, answer: str, options: Sequence[str]) -> str:
        if answer in options or not answer.isdecimal():
            return answer
        if self._first_number is None or not 0 <= int(answer) - self._first_number < len(options):
            raise DriveLeoError(f"nothing tells which option the answer {answer} is; give its letter.")
        return ascii_uppercase[int(answer) - self._first_number]

    def question(self, row: TableRow) -> Question:
        """Without an id column, each wording is numbered, so it has one id on every clip."""
        text, written = (
            plain_spaces(row["question"]),
            [taken_apart(plain_spaces(a)) for a in _references(row)],
        )
        answers = given_answers(answer for _, answer in written)
        if text and self._has_options and any(options := list(map(plain_spaces, self._listed(row)))):
            if len(options) > len(ascii_uppercase):
                raise DriveLeoError(f"it has {len(options)} options; give {len(ascii_uppercase)} at most.")
            answers = tuple(self._letter(answer, options) for answer in answers)
            lettered = len(options) == 1 or re.match(r"\(?A[.):] ", options[0])
            lines = [
                o if lettered else f"{m}. {o}" for m, o in zip(ascii_uppercase, options, strict=False) if o
            ]
            listed = re.search(rf"\bA[.):] *{re.escape(options[0])}", text) or "\n".join(lines) in text
            text = text if listed else "\n".join([text, *lines])
        reasoning = plain_spaces(row["reasoning"]) or (written[0][0] if written else "")
        name = row["id"] or f"q{self._numbers.setdefault(text, len(self._numbers) + 1)}"
        category = plain_spaces(row["category"])
        return check_question(Question(name, text, answers, category or None, reasoning=reasoning or None))


def read_questions(path: StrPath, bad: BadInput | None = None) -> Iterator[AskedRow]:
    """Each is for one moment, one recording or every clip."""
    table, bad = (
        QuestionTable(path, {name: COLUMN_ALIASES[name] for name in ("file", "time")}, {}),
        bad or BadInput(),
    )
    for row in table.rows(bad):
        with bad.guard(row.where):
            time = parse_time(row["time"]) if row["time"] else None
            yield AskedRow(row.where, row["file"], time, table.question(row))
