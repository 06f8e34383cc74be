"""The DriveLM challenge's scores, as its own script gives them, kept by question for resampling."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.bootstrap import Array, Measure, mean_of, weighted_mean
from drive_leo.evaluation.judges.chat import ChatJudge
from drive_leo.evaluation.metrics.captions import Captions, bleu_orders
from drive_leo.predictions import Prediction

TAGS = ("accuracy", "gpt", "language", "match")
"""What a question's tag, which is a place in this list, counts it towards."""

NEAR = 16
_DECIMAL = re.compile(r"\d+\.\d+")

Point = tuple[float, float]


def points(text: str) -> list[Point]:
    """Every number with a decimal point, taken in twos, whether or not it stands in an object's tag."""
    numbers = list(map(float, _DECIMAL.findall(text)))
    return list(zip(numbers[::2], numbers[1::2], strict=False))


def matched(answer: str, reference: str) -> list[Point]:
    """The reference's points that the answer finds. Each of the answer's takes the nearest that is left."""
    left, found = points(reference), []
    for x, y in points(answer):
        distances = [abs(x - other_x) + abs(y - other_y) for other_x, other_y in left]
        if distances and min(distances) < NEAR:
            found.append(left.pop(distances.index(min(distances))))
    return found


def _f1(answer: str, reference: str) -> float:
    return 200 * len(matched(answer, reference)) / max(1, len(points(answer)) + len(points(reference)))


def language_score(weights: Array, statistics: Array) -> Array:
    """From ROUGE-L, CIDEr and BLEU's counts, which are NaN for the questions that don't count."""
    rouge, cider = (weighted_mean(weights, statistics[:, [column]]) for column in (0, 1))
    scores: Array = (
        bleu_orders(weights, np.nan_to_num(statistics[:, 2:])).mean(axis=1) + rouge + cider / 10
    ) / 3
    return scores


def final_score(weights: Array, statistics: Array) -> Array:
    """From the GPT score, accuracy, match, and then what `language_score` takes."""
    gpt, accuracy, match = (weighted_mean(weights, statistics[:, [column]]) for column in range(3))
    return 0.4 * gpt + 0.2 * (accuracy + match + language_score(weights, statistics[:, 3:]))


class Challenge:
    """One run's answers. A question with no row has an empty answer, and a grade of 0."""

    def __init__(self, items: Sequence[Reference], run: Sequence[Prediction | None]) -> None:
        self._items, self._run = items, run
        self._answers = [row.answer if row else "" for row in run]
        self._grades: dict[int, float | None] = {}
        self._language_parts: dict[str, float] = {}
        self._reached: list[int] = []
        found: dict[str, list[Point]] = {}
        for row, item in enumerate(items):
            if item.key[0] not in found:
                found[item.key[0]] = matched(self._answers[row], item.answers[0])
            elif not all(point in found[item.key[0]] for point in points(item.question)):
                continue
            self._reached.append(row)

    def _tagged(self, tag: str) -> list[int]:
        return [row for row in self._reached if TAGS.index(tag) in self._items[row].tags]

    def _rows(self, tag: str) -> list[int]:
        if rows := self._tagged(tag):
            return rows
        if not any(item.tags for item in self._items):
            raise DriveLeoError("The references have no DriveLM tags; use the challenge's test_eval.json.")
        raise DriveLeoError(f"No question that DriveLM's rule lets through is tagged for {tag}.")

    def _spread(self, rows: Sequence[int], values: Any) -> Array:
        """Values, or rows of them, for some questions, with NaN for the others."""
        spread = np.full((len(self._items), *np.shape(values)[1:]), np.nan)
        spread[list(rows)] = values
        return spread

    def accuracy(self) -> Measure:
        rows = self._rows("accuracy")
        return mean_of(self._spread(rows, [self._answers[row] in self._items[row].answers for row in rows]))

    def f1(self) -> Measure:
        rows = self._rows("match")
        scores = [_f1(self._answers[row], self._items[row].answers[0]) for row in rows]
        return mean_of(self._spread(rows, scores), scale=1)

    @cached_property
    def language(self) -> Measure:
        rows = self._rows("language")
        captions = Captions(
            [self._items[row].answers for row in rows], [[self._answers[row] for row in rows]]
        )
        (rouge,), (cider,), (bleu,) = captions.rouge_l(), captions.cider(), captions.bleu()
        orders = bleu_orders(np.ones((1, len(rows))), bleu.statistics)[0].tolist()
        self._language_parts = {f"bleu_{n}": value for n, value in enumerate(orders, 1)}
        self._language_parts |= {
            "rouge_l": rouge.statistics.mean().item(),
            "cider": cider.statistics.mean().item(),
        }
        statistics = np.hstack([rouge.statistics, cider.statistics, bleu.statistics])
        return Measure(self._spread(rows, statistics), language_score)

    def _graded(self, tag: str, judge: ChatJudge) -> Measure:
        rows = self._rows(tag)
        asked = [row for row in rows if self._run[row] and row not in self._grades]
        grades = judge.grades(
            [(self._items[r].question, self._items[r].answers, self._answers[r]) for r in asked]
        )
        judge.require_readable([grade is not None for grade in grades])
        self._grades.update(zip(asked, grades, strict=True))
        return mean_of(self._spread(rows, [self._grades.get(row) or 0 for row in rows]), scale=1)

    def gpt(self, judge: ChatJudge) -> Measure:
        return self._graded("gpt", judge)

    def match(self, judge: ChatJudge) -> Measure:
        return mean_of((self.f1().statistics + self._graded("match", judge).statistics)[:, 0] / 2, scale=1)

    def final(self, judge: ChatJudge) -> Measure:
        # What costs nothing goes first, so that nothing is paid for a score that cannot be had.
        accuracy, language = self.accuracy(), self.language
        parts = (self.gpt(judge), accuracy, self.match(judge), language)
        return Measure(np.hstack([part.statistics for part in parts]), final_score)

    @property
    def unreadable(self) -> int:
        return sum(grade is None for grade in self._grades.values())

    def details(self) -> dict[str, Any]:
        """How many questions each part counts and the rule skips, and the language score's own parts."""
        counts = {tag: len(self._tagged(tag)) for tag in TAGS}
        return {"questions": counts, "skipped": len(self._items) - len(self._reached)} | self._language_parts

    def note(self) -> str:
        details = self.details()
        counts = ", ".join(
            f"{count:,} for {tag.replace('gpt', 'GPT')}" for tag, count in details["questions"].items()
        )
        return (
            f"DriveLM's rule skips {details['skipped']:,} of {len(self._items):,} questions, about objects "
            f"that the frame's first answer did not place; it counts {counts}."
        )
