"""The rows that have been read so far, with their filters and orders."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drive_leo.evaluation.answers.short_answers import words
from drive_leo.predictions import Key
from drive_leo.scenes import Question

from ..index import search_texts
from .rows import ReviewRow

Mask = NDArray[np.bool_]
Facts = NDArray[Any]

ALL, NOT_REVIEWED, SCENE_ORDER = "All", "Not reviewed", "Scene order"
_FACTS = np.dtype(
    [("position", np.int64), ("answers", np.int16), ("right", np.int16), ("yes", float), ("sure", float)]
    + [(name, bool) for name in ("differ", "referenced", "model_labelled", "taken_in")]
)


@lru_cache(2**16)
def _said(answer: str) -> tuple[str, ...]:
    return tuple(words(answer))


def facts_of(rows: Sequence[ReviewRow]) -> Facts:
    """All that filters and orders look at, so that choosing one is quick in a list of any length."""
    facts = [
        (
            row.position,
            sum(map(bool, row.answers)),
            row.verdicts.count(True),
            row.yes_probability,
            row.question.confidence,
            len(row.answers) > 1 and len({_said(given.answer) for given in row.answers if given}) > 1,
            bool(row.question.answers),
            row.question.source == "model",
            row.taken_in is not None,
        )
        for row in rows
    ]
    return np.array(facts, _FACTS)


class Window(NamedTuple):
    """Some rows of a list, and how many more it has before and after them."""

    rows: list[ReviewRow]
    before: int
    after: int


class Table:
    """It never changes, so that pages can read one while a longer one is made. Rows are in scene order.

    `names` has a name for each column of answers, and `position` finds a scene by its id.
    """

    def __init__(
        self,
        names: Sequence[str],
        rows: Sequence[ReviewRow],
        facts: Facts,
        position: Callable[[str], int | None],
    ) -> None:
        self.names, self.rows, self._position = names, rows, position
        self._positions, self._taken_in = np.ascontiguousarray(facts["position"]), facts["taken_in"]
        self.answered: Mask = facts["answers"] > 0
        self.has_references = bool((facts["referenced"] & self.answered).any())
        self.model_labelled = bool(facts["model_labelled"].any())
        # A row that some file did not answer is neither right nor wrong.
        whole, right = facts["answers"] == len(names), facts["right"]
        marked, several = whole & facts["referenced"], len(names) > 1
        filters = {
            ALL: (self.answered, True),
            "Wrong": (marked & (right < len(names)), self.has_references),
            "Right": (marked & (right == len(names)), self.has_references),
            "Disagree": (whole & facts["differ"], several),
            "Only one right": (marked & (right == 1), several and self.has_references),
            "Unanswered": (~whole, not whole.all()),
        }
        self._masks: dict[str, Mask] = {name: mask for name, (mask, offered) in filters.items() if offered}
        self.filters = [*self._masks, NOT_REVIEWED]
        yes, sure = facts["yes"], facts["sure"]
        self.has_probabilities = not np.isnan(yes).all()
        # A confidence is that of the scenes' own answer, so it orders only the labels themselves.
        self.has_confidences = not (np.isnan(sure).all() or self.has_references)
        keys = (
            {"Most likely yes first": -yes, "Least likely yes first": yes} if self.has_probabilities else {}
        )
        keys |= {"Least certain first": sure} if self.has_confidences else {}
        # Answers with nothing to be checked against are a search's hits, or a teacher's labels.
        self.orders = [SCENE_ORDER, *keys] if self.has_references else [*keys, SCENE_ORDER]
        self._keys = keys | {SCENE_ORDER: self._positions}
        self._sorted: dict[str, NDArray[np.intp]] = {}
        self._saved: tuple[object, dict[int, Question]] = (None, {})
        self._matches: tuple[str, Sequence[int]] = ("", ())

    def number(self, scene_id: str, question_id: str | None) -> int | None:
        """With no question, the scene's first row."""
        if not self.rows or (position := self._position(scene_id)) is None:
            return None
        own = range(self._positions.searchsorted(position), self._positions.searchsorted(position, "right"))
        return next((number for number in own if question_id in (None, self.rows[number].question.id)), None)

    def _saved_rows(self, reviewed: Mapping[Key, Question]) -> dict[int, Question]:
        known, saved = self._saved
        if known is not reviewed:
            saved = {
                n: question for key, question in reviewed.items() if (n := self.number(*key)) is not None
            }
            self._saved = (reviewed, saved)
        return saved

    def done(self, reviewed: Mapping[Key, Question]) -> Mask:
        mask: Mask = self._taken_in.copy()
        mask[list(self._saved_rows(reviewed))] = True
        return mask

    @cached_property
    def _texts(self) -> list[str]:
        return [row.text for row in self.rows]

    def _matching(self, text: str, reviewed: Mapping[Key, Question]) -> Mask:
        known, found = self._matches
        if known != text:
            self._matches = text, (found := search_texts(self._texts, text))
        saved = list(self._saved_rows(reviewed).items())
        texts = [self._texts[n] + f"\n{q.answers[0]}\n{q.reviewer or ''}".casefold() for n, q in saved]
        mask = np.zeros(len(self.rows), bool)
        mask[[*found, *(saved[place][0] for place in search_texts(texts, text))]] = True
        return mask

    def select(self, show: str, text: str, reviewed: Mapping[Key, Question]) -> Mask:
        mask = self.answered & ~self.done(reviewed) if show == NOT_REVIEWED else self._masks[show]
        return mask & self._matching(text, reviewed) if text.strip() else mask

    def window(self, passing: Mask, order: str, around: int | None, before: int, after: int) -> Window:
        """The row `around`, whether or not it passes, and its neighbours that do. None is the first row.

        A place is a row, never a count, so it holds while saves take other rows out of the list.
        """
        if order not in self._sorted:
            self._sorted[order] = np.argsort(self._keys[order], kind="stable")  # NaN, for no figure, is last.
        ordered = self._sorted[order]
        listed = ordered[passing[ordered] | (ordered == around)]
        place = 0 if around is None else int(np.flatnonzero(listed == around)[0])
        start, end = max(0, place - before), min(len(listed), place + 1 + after)
        return Window([self.rows[number] for number in listed[start:end]], start, len(listed) - end)
