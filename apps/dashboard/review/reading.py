"""Reading the answers that are to be reviewed, and marking them, while pages show what has come."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np

from drive_leo.evaluation.answers.answer_files import AnswerFile
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.metrics.geometry import is_geometric
from drive_leo.evaluation.metrics.verdicts import is_right
from drive_leo.progress import notify

from ..index import SceneIndex
from .rows import ReviewRow, all_rows, first_rows, label_rows
from .table import Table, facts_of

Rule = Callable[[str, tuple[str, ...], str, int], bool]

FIRST_ROWS = 1500
ROWS_AT_A_TIME = 20_000


def _mark(rows: Iterable[ReviewRow], rule: Rule) -> None:
    for row in rows:
        asked, references = row.question.question, row.question.answers
        row.verdicts = tuple(
            [rule(asked, references, a.answer, row.frames) if a and references else None for a in row.answers]
        )


class Review:
    """`table` is replaced as it grows. Its verdicts come from a rule until a judge has been through it.

    `read_files` gives the files of answers, or only so many rows of each. With no files, the answers are
    those that `drive-leo label` wrote into the scenes.
    """

    def __init__(self, index: SceneIndex, read_files: Callable[[int | None], Sequence[AnswerFile]]) -> None:
        self._index, self._read_files = index, read_files
        self._rule: Rule = lru_cache(2**16)(is_right)
        self.table = Table([], [], facts_of([]), index.position)
        self.notes: list[str] = []
        self.judge_label: str | None = None
        self.unreadable = 0

    def read_first(self) -> None:
        """Something to start on, since a long file takes many seconds to read."""
        if files := self._read_files(FIRST_ROWS):
            self._fill(_names(files), first_rows(self._index, files))

    def read(self) -> None:
        if files := self._read_files(None):
            self._fill(_names(files), all_rows(self._index, files, self._note))
            self.notes += [note for file in files for note in file.notes]
        elif self._index.labelled:
            self._fill([", ".join(sorted(self._index.teachers))], label_rows(self._index))

    def _fill(self, names: Sequence[str], coming: Iterable[ReviewRow]) -> None:
        rows: list[ReviewRow] = []
        facts, remaining = facts_of([]), iter(coming)
        while more := list(islice(remaining, ROWS_AT_A_TIME)):
            _mark(more, self._rule)
            rows, facts = rows + more, np.concatenate([facts, facts_of(more)])
            self.table = Table(names, rows, facts, self._index.position)

    def _note(self, message: str) -> None:
        self.notes.append(message)
        notify(message)

    def apply_judge(self, judge: Judge) -> None:
        """Paths and boxes are left to their rule, as in scoring."""
        names, rows = self.table.names, self.table.rows
        referenced = (row for row in rows if row.question.answers and any(row.answers))
        in_words = [
            row for row in referenced if not is_geometric(row.question.question, row.question.answers)
        ]
        asked = [(row.question, row.answers) for row in in_words]
        cases = [(q.question, q.answers, given.answer) for q, answers in asked for given in answers if given]
        if cases:
            verdicts = judge.verdicts(cases)
            by_case = dict(zip(cases, verdicts, strict=True))
            _mark(in_words, lambda *case: by_case[case[:3]].correct)
            self.table = Table(names, rows, facts_of(rows), self._index.position)
            self.judge_label, self.unreadable = judge.label, sum(verdict.unreadable for verdict in verdicts)


def _names(files: Sequence[AnswerFile]) -> list[str]:
    names = [file.name for file in files]
    return names if len(set(names)) == len(names) else [file.source for file in files]
