"""A user's own table of questions, each for one moment, one recording or every clip."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drive_leo.scenes import Question
from drive_leo.storage.files import StrPath
from drive_leo.tables import TableRow, iter_table

from .clocks import parse_time
from .questions import check_question, given_answers
from .results import BadInput

_OPTIONAL = ("file", "time", "answer", "id", "category")
COLUMN_ALIASES: dict[str, Sequence[str]] = {
    "question": ("questions", "q", "prompt"),
    "file": ("video", "recording", "filename", "path", "clip", "video file", "video path", "video name"),
    "time": ("time (s)", "time (sec)", "time (seconds)", "time (mm:ss)", "seconds", "timestamp", "at", "t"),
    "answer": ("answers", "a", "reference", "ground truth"),
    "id": ("question_id",),
}


@dataclass(frozen=True)
class AskedRow:
    """`file` is empty, and `time` is None, where the row leaves them open."""

    where: str
    file: str
    time: float | None
    question: Question


def row_question(row: TableRow, numbers: dict[str, int]) -> Question:
    """Without an id column, each wording is numbered in `numbers`, so it has one id on every clip."""
    text = row["question"]
    name = row["id"] or f"q{numbers.setdefault(text, len(numbers) + 1)}"
    return check_question(Question(name, text, given_answers(row.texts("answer")), row["category"] or None))


def read_questions(table: StrPath, bad: BadInput) -> Iterator[AskedRow]:
    numbers: dict[str, int] = {}
    rows = iter_table(
        table, ("question",), _OPTIONAL, aliases=COLUMN_ALIASES, on_bad=bad, say_unused=True, typed=True
    )
    for row in rows:
        with bad.guard(row.where):
            time = parse_time(row["time"]) if row["time"] else None
            yield AskedRow(row.where, row["file"], time, row_question(row, numbers))
