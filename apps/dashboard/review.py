"""Predictions joined to their questions, with verdicts, filters and orders."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.judge import Judge
from drive_leo.evaluation.rules import choices, chooses_right, words
from drive_leo.evaluation.scoring import run_name
from drive_leo.files import StrPath
from drive_leo.predictions import Prediction, read_predictions
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Question
from drive_leo.tables import clean_text

from .index import SceneIndex, search_texts

Verdicts = tuple[bool | None, ...]
"""One for each file: None where it has no answer, or the question has no reference."""


@dataclass
class Row:
    """A question, the position of its scene, and each file's answer to it."""

    position: int
    scene_id: str
    question: Question
    answers: tuple[Prediction | None, ...]
    judged: Verdicts | None = None

    @cached_property
    def _ruled(self) -> Verdicts:
        asked, references = self.question.question, self.question.answers
        return tuple(
            chooses_right(asked, references, given.answer) if given and references else None
            for given in self.answers
        )

    @property
    def verdicts(self) -> Verdicts:
        return self.judged or self._ruled

    @property
    def failure(self) -> str:
        """With no judge, an open answer may be right in other words; all that is known is that it differs."""
        closed = choices(self.question.question, self.question.answers, "") is not None
        return "Wrong" if self.judged or closed else "Differs"

    @property
    def yes_probability(self) -> float | None:
        """From the first file that gives one."""
        return next((a.yes_probability for a in self.answers if a and a.yes_probability is not None), None)


def _answers_differ(row: Row) -> bool:
    return len({tuple(words(given.answer)) for given in row.answers if given}) > 1


FILTERS: dict[str, Callable[[Row], bool]] = {
    "All": lambda row: True,
    "Wrong": lambda row: False in row.verdicts,
    "Right": lambda row: True in row.verdicts and False not in row.verdicts,
    "Disagree": _answers_differ,
    "Only one right": lambda row: row.verdicts.count(True) == 1 and False in row.verdicts,
}
ORDERS = {"Scene order": 0, "Most likely yes first": -1, "Least likely yes first": 1}


class Review:
    """Verdicts come from the `choice` rule until a judge has been through every row."""

    def __init__(self, index: SceneIndex, files: Sequence[StrPath]) -> None:
        names = list(map(run_name, files))
        self.names = names if len(set(names)) == len(names) else list(map(str, files))
        self.notes: list[str] = []
        self.judge_label: str | None = None
        self.rows = self._join(index, files)
        self.has_references = any(row.question.answers for row in self.rows)
        self.has_probabilities = any(row.yes_probability is not None for row in self.rows)

    def _join(self, index: SceneIndex, files: Sequence[StrPath]) -> list[Row]:
        given: dict[int, dict[str, list[Prediction | None]]] = defaultdict(dict)
        counts = []
        for column, file in enumerate(files):
            predictions = read_predictions(file)
            homes = _homes(index, file) if any(not row.segment_id for row in predictions) else None
            keys, conflicts = set(), 0
            for row in predictions:
                position = (
                    homes(row.question_id) if homes and not row.segment_id else index.position(row.segment_id)
                )
                keys.add((position, *row.key))
                if position is not None:
                    answers = given[position].setdefault(row.key[1], [None] * len(files))
                    first = answers[column] = answers[column] or row
                    conflicts += first.answer != row.answer
            counts.append(len(keys))
            if conflicts:
                self._note(f"{file} answers {counted(conflicts, 'question')} twice; the first is shown.")
        rows = []
        for position in track(sorted(given), "Matching predictions", "scene"):
            scene_id, questions = index.questions(position)
            for question in questions:
                if found := given[position].get(clean_text(question.id)):
                    rows.append(Row(position, scene_id, question, tuple(found)))
        for column, (file, count) in enumerate(zip(files, counts, strict=True)):
            matched = sum(row.answers[column] is not None for row in rows)
            if not matched:
                raise DriveLeoError(
                    f"{file} has {counted(count, 'answer')}, but none to a question in {index.path}; "
                    "give the scene file that they were predicted from."
                )
            if matched < count:
                self._note(f"Left out of {file}: {counted(count - matched, 'answer')} to no question here.")
        return rows

    def _note(self, message: str) -> None:
        self.notes.append(message)
        notify(message)

    @property
    def filters(self) -> list[str]:
        several, judged = len(self.names) > 1, self.has_references
        usable = (True, judged, judged, several, several and judged)
        return [name for name, offered in zip(FILTERS, usable, strict=True) if offered]

    @property
    def first_order(self) -> str:
        """Answers with nothing to be checked against are a search, whose best hits come first."""
        return (
            "Most likely yes first" if self.has_probabilities and not self.has_references else "Scene order"
        )

    def apply_judge(self, judge: Judge) -> None:
        rows = [row for row in self.rows if row.question.answers]
        cases = [(r.question.question, r.question.answers, a.answer) for r in rows for a in r.answers if a]
        verdicts = iter(judge.verdicts(cases))
        for row in rows:
            row.judged = tuple(next(verdicts).correct if given else None for given in row.answers)
        self.judge_label = judge.label

    @cached_property
    def _texts(self) -> list[str]:
        def text(row: Row) -> str:
            answers = (given.answer for given in row.answers if given)
            return "\n".join((row.scene_id, row.question.question, *row.question.answers, *answers))

        return [text(row).casefold() for row in self.rows]

    def select(self, show: str = "All", text: str = "", order: str = "Scene order") -> list[int]:
        """The numbers of the rows to list. Rows with no probability of yes come last in either order."""
        found = search_texts(self._texts, text) if text.strip() else range(len(self.rows))
        kept = [number for number in found if FILTERS[show](self.rows[number])]

        def rank(number: int) -> float:
            probability = self.rows[number].yes_probability
            return 2 if probability is None else ORDERS[order] * probability

        return sorted(kept, key=rank) if ORDERS[order] else kept


def _homes(index: SceneIndex, file: StrPath) -> Callable[[str], int | None]:
    """Finds a question's scene by the question's id alone, for rows that name no scene."""
    positions = defaultdict(list)
    for position in range(len(index)):
        for question in index.questions(position)[1]:
            positions[clean_text(question.id)].append(position)

    def home(question_id: str) -> int | None:
        found = positions.get(question_id, [])
        if len(found) > 1:
            raise DriveLeoError(
                f"{file}: {len(found):,} scenes have a question {question_id!r}; add a segment_id column."
            )
        return found[0] if found else None

    return home
