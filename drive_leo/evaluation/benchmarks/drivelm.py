"""DriveLM: its file of questions, and the challenge's scores as its own script gives them."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from drive_leo.endpoint import PREFIX
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.bootstrap import Array, Measure, mean_of, spread, weighted_mean
from drive_leo.evaluation.judges.chat import ChatJudge
from drive_leo.evaluation.judges.loading import is_language_model
from drive_leo.evaluation.metrics.captions import Captions, bleu_orders
from drive_leo.evaluation.metrics.metric import Answers, Marker, Metric, Unsuited, has_answer
from drive_leo.storage.files import read_json
from drive_leo.tables import clean_text

TAGS = ("accuracy", "gpt", "language", "match")
"""What a question's tag, which is a place in this list, counts it towards."""

_STAGES = ("perception", "prediction", "planning", "behavior")
NEAR = 16
_DECIMAL = re.compile(r"\d+\.\d+")

Point = tuple[float, float]


def is_question_file(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"key_frames"' in file.read(65536)


def read_question_file(path: Path) -> list[Reference]:
    """The challenge's own file, which needs no images to be scored against. An id is a position."""

    def reference(scene: str, number: int, stage: str, pair: Any) -> Reference:
        answers = (clean_text(pair.get("A") or ""),)
        tags = tuple(map(int, pair.get("tag") or ()))
        return Reference((scene, f"{scene}_{number}"), clean_text(pair["Q"]), answers, stage, (), tags)

    try:
        return [
            reference(f"{drive}_{token}", number, *staged)
            for drive, entry in read_json(path).items()
            for token, frame in entry["key_frames"].items()
            for number, staged in enumerate((s, pair) for s in _STAGES for pair in frame["QA"].get(s, ()))
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DriveLeoError(
            f"{path} is not laid out as DriveLM's files are; `drive-leo prepare drivelm` says where."
        ) from None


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

    def __init__(self, items: Sequence[Reference], run: Answers) -> None:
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
        raise DriveLeoError(f"No question that DriveLM's rule lets through is tagged for {tag}.")

    def _spread(self, rows: Sequence[int], values: Any) -> Array:
        return spread(values, rows, len(self._items))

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
        asked = [
            row for row in rows if (said := self._run[row]) and has_answer(said) and row not in self._grades
        ]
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

    def newly_unreadable(self) -> int:
        """How many grades could not be read, since this was last asked."""
        unread = [row for row, grade in self._grades.items() if grade is None]
        self._grades.update(dict.fromkeys(unread, 0))
        return len(unread)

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


def _challenges(marker: Marker) -> list[Challenge]:
    if not any(item.tags for item in marker.items):
        raise Unsuited("The references have no DriveLM tags; use the challenge's test_eval.json.")
    return [Challenge(marker.items, run) for run in marker.runs]


def _measure(part: Callable[..., Measure], graded: bool, marker: Marker) -> list[Measure]:
    challenges = marker.shared(_challenges)
    if graded and not is_language_model(marker.named_judge):
        raise DriveLeoError(f"These can't be had without a language model; give --judge {PREFIX}NAME.")
    measures = [part(each, marker.loaded_judge) if graded else part(each) for each in challenges]
    if graded:
        marker.grader = marker.loaded_judge
    for marks, challenge in zip(marker.marks, challenges, strict=True):
        marks.notes += [challenge.note()] * ("drivelm" not in marks.details)
        marks.details["drivelm"] = challenge.details()
        marks.count_unreadable_replies(challenge.newly_unreadable())
    return measures


def _metric(name: str, label: str, part: Callable[..., Measure], graded: bool = False, **more: Any) -> Metric:
    measure = partial(_measure, part, graded)
    return Metric(
        f"drivelm_{name}", f"DriveLM {label}", measure=measure, judged=graded, graded=graded, **more
    )


METRICS = (
    _metric("final", "final", Challenge.final, graded=True, combine=final_score, beside=("drivelm_f1",)),
    _metric("accuracy", "accuracy", Challenge.accuracy),
    _metric("gpt", "GPT score", Challenge.gpt, graded=True),
    _metric("language", "language", lambda each: each.language, combine=language_score),
    _metric("match", "match", Challenge.match, graded=True, beside=("drivelm_f1",)),
    _metric("f1", "coordinates F1", Challenge.f1),
)
