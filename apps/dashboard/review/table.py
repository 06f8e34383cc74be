"""Answers joined to their questions, with verdicts, filters and orders."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import AnswerFile
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.metrics.rules import choices, chooses_right, words
from drive_leo.predictions import Key, Prediction
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Question
from drive_leo.storage.files import StrPath
from drive_leo.tables import clean_text

from ..index import SceneIndex, search_texts

Mask = NDArray[np.bool_]
Numbers = NDArray[np.intp]

ALL, NOT_REVIEWED, SCENE_ORDER = "All", "Not reviewed", "Scene order"


@dataclass(slots=True)
class ReviewRow:
    """A question, the position of its scene, and each file's answer to it.

    A verdict is None where that file has no answer, or the question has no reference.
    """

    position: int
    scene_id: str
    question: Question
    answers: tuple[Prediction | None, ...]
    verdicts: tuple[bool | None, ...] = ()

    @property
    def closed(self) -> bool:
        """With no judge, an open answer may be right in other words; all that is known is that it differs."""
        return choices(self.question.question, self.question.answers, "") is not None

    @property
    def yes_probability(self) -> float | None:
        """From the first file that gives one."""
        return next((a.yes_probability for a in self.answers if a and a.yes_probability is not None), None)


class Window(NamedTuple):
    """Some rows of a list, and how many more it has before and after them."""

    rows: list[ReviewRow]
    before: int
    after: int


class Review:
    """With no files, the answers are those that `drive-leo label` wrote into the scenes.

    Every filter and order is worked out beforehand, so that choosing one is quick in a list of any length.
    Verdicts come from the `choice` rule until a judge has been through every row.
    """

    def __init__(self, index: SceneIndex, files: Sequence[AnswerFile]) -> None:
        self.names = [", ".join(sorted(index.teachers))]
        self.notes: list[str] = []
        self.judge_label: str | None = None
        self.unreadable = 0
        self.rows = self._join(index, files) if files else list(_teachers_rows(index))
        self.has_references = any(row.question.answers for row in self.rows)
        self.model_labelled = any(row.question.source == "model" for row in self.rows)
        self._starts = {row.scene_id: number for number, row in reversed(list(enumerate(self.rows)))}
        self._masks = {ALL: self._mask(lambda row: True)}
        self._whole = self._mask(lambda row: all(row.answers))
        self._mark(lru_cache(2**16)(chooses_right))
        if len(self.names) > 1:
            said = lru_cache(2**16)(lambda text: tuple(words(text)))
            differ = self._mask(lambda row: len({said(a.answer) for a in row.answers if a}) > 1)
            self._masks["Disagree"] = differ & self._whole
        if not self._whole.all():
            self._masks["Unanswered"] = ~self._whole
        yes = np.array([row.yes_probability for row in self.rows], float)
        sure = np.array([None if files else row.question.confidence for row in self.rows], float)
        self.has_probabilities, self.has_confidences = not np.isnan(yes).all(), not np.isnan(sure).all()
        keys = {"Most likely yes first": -yes, "Least likely yes first": yes, "Least certain first": sure}
        # Rows that lack the figure are NaN, which sorts last.
        self.orders: dict[str, Numbers] = {SCENE_ORDER: np.arange(len(self.rows))} | {
            name: np.argsort(key, kind="stable") for name, key in keys.items() if not np.isnan(key).all()
        }
        self._reviewed: tuple[object, Mask] = (None, self._whole)
        self._matching = lru_cache(8)(self._search)

    def _join(self, index: SceneIndex, files: Sequence[AnswerFile]) -> list[ReviewRow]:
        paths, names = [file.source for file in files], [file.name for file in files]
        self.names = names if len(set(names)) == len(names) else paths
        given: dict[int, dict[str, list[Prediction | None]]] = defaultdict(dict)
        counts = []
        for column, (path, file) in enumerate(zip(paths, files, strict=True)):
            homes = _homes(index, path) if any(not row.segment_id for row in file.rows) else None
            keys, conflicts = set(), 0
            for row in file.rows:
                position = (
                    homes(row.question_id) if homes and not row.segment_id else index.position(row.segment_id)
                )
                keys.add((position, *(key := row.key)))
                if position is not None:
                    answers = given[position].setdefault(key[1], [None] * len(files))
                    first = answers[column] = answers[column] or row
                    conflicts += first.answer != row.answer
            counts.append(len(keys))
            if conflicts:
                self._note(f"{path} answers {counted(conflicts, 'question')} twice; the first is shown.")
        rows = []
        for position in track(sorted(given), "Matching predictions", "scene"):
            scene_id, questions = index.questions(position)
            for question in questions:
                if found := given[position].get(clean_text(question.id)):
                    for file, answer in zip(files, found, strict=True):
                        if answer:
                            file.check(answer, scene_id, question.question)
                    rows.append(ReviewRow(position, scene_id, question, tuple(found)))
        for column, (path, count) in enumerate(zip(paths, counts, strict=True)):
            matched = sum(row.answers[column] is not None for row in rows)
            if not matched:
                raise DriveLeoError(
                    f"{path} has {counted(count, 'answer')}, but none to a question in {index.path}; "
                    "give the scene file that they were predicted from."
                )
            if matched < count:
                self._note(f"Left out of {path}: {counted(count - matched, 'answer')} to no question here.")
        self.notes += [note for file in files for note in file.notes]
        return rows

    def _note(self, message: str) -> None:
        self.notes.append(message)
        notify(message)

    def _mask(self, passes: Callable[[ReviewRow], bool]) -> Mask:
        return np.fromiter(map(passes, self.rows), bool, len(self.rows))

    def _mark(self, is_right: Callable[[str, tuple[str, ...], str], bool]) -> None:
        """A row that some file did not answer is neither right nor wrong."""
        for row in track(self.rows, "Marking answers", "question"):
            asked, references = row.question.question, row.question.answers
            row.verdicts = tuple(
                is_right(asked, references, given.answer) if given and references else None
                for given in row.answers
            )
        if self.has_references:
            right = np.array([row.verdicts.count(True) for row in self.rows])
            marked = self._mask(lambda row: None not in row.verdicts)
            self._masks["Wrong"] = marked & (right < len(self.names))
            self._masks["Right"] = right == len(self.names)
            if len(self.names) > 1:
                self._masks["Only one right"] = marked & (right == 1)

    def apply_judge(self, judge: Judge) -> None:
        rows = [row for row in self.rows if row.question.answers]
        cases = [(r.question.question, r.question.answers, a.answer) for r in rows for a in r.answers if a]
        verdicts = judge.verdicts(cases)
        by_case = dict(zip(cases, verdicts, strict=True))
        self._mark(lambda *case: by_case[case].correct)
        self.judge_label, self.unreadable = judge.label, sum(verdict.unreadable for verdict in verdicts)

    @property
    def filters(self) -> list[str]:
        names = (ALL, "Wrong", "Right", "Disagree", "Only one right", "Unanswered")
        return [name for name in names if name in self._masks] + [NOT_REVIEWED]

    @property
    def first_order(self) -> str:
        """Answers with nothing to be checked against are a search's hits, or a teacher's labels."""
        others = [name for name in self.orders if name != SCENE_ORDER]
        return others[0] if others and not self.has_references else SCENE_ORDER

    def number(self, scene_id: str, question_id: str | None) -> int | None:
        """With no question, the scene's first row."""
        for number in range(self._starts.get(scene_id, len(self.rows)), len(self.rows)):
            if self.rows[number].scene_id != scene_id:
                break
            if question_id in (None, self.rows[number].question.id):
                return number
        return None

    def done(self, reviewed: Mapping[Key, Question]) -> Mask:
        known, mask = self._reviewed
        if known is not reviewed:
            mask = np.zeros(len(self.rows), bool)
            mask[[number for key in reviewed if (number := self.number(*key)) is not None]] = True
            self._reviewed = (reviewed, mask)
        return mask

    @cached_property
    def _texts(self) -> list[str]:
        def text(row: ReviewRow) -> str:
            answers = (given.answer for given in row.answers if given)
            return "\n".join((row.scene_id, row.question.question, *row.question.answers, *answers))

        return [text(row).casefold() for row in self.rows]

    def _search(self, text: str) -> Mask:
        mask = np.zeros(len(self.rows), bool)
        mask[list(search_texts(self._texts, text))] = True
        return mask

    def select(self, show: str, text: str, reviewed: Mapping[Key, Question]) -> Mask:
        if show not in self.filters:
            raise DriveLeoError(f"These answers have no filter {show!r}; reload the page.")
        mask = ~self.done(reviewed) if show == NOT_REVIEWED else self._masks[show]
        return mask & self._matching(text) if text.strip() else mask

    def window(self, passing: Mask, order: str, around: int | None, before: int, after: int) -> Window:
        """The row `around`, whether or not it passes, and its neighbours that do. None is the first row.

        A place is a row, never a count, so it holds while saves take other rows out of the list.
        """
        if order not in self.orders:
            raise DriveLeoError(f"These answers have no order {order!r}; reload the page.")
        ordered = self.orders[order]
        listed = ordered[passing[ordered] | (ordered == around)]
        place = 0 if around is None else int(np.flatnonzero(listed == around)[0])
        start, end = max(0, place - before), min(len(listed), place + 1 + after)
        return Window([self.rows[number] for number in listed[start:end]], start, len(listed) - end)


def _teachers_rows(index: SceneIndex) -> Iterator[ReviewRow]:
    for position in track(range(len(index)), "Reading labels", "scene"):
        scene_id, questions = index.questions(position)
        for label in questions:
            if label.teacher and label.answers:
                asked = Question(label.id, label.question, confidence=label.confidence)
                yield ReviewRow(
                    position, scene_id, asked, (Prediction(scene_id, label.id, label.answers[0]),)
                )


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
