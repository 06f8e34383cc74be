"""Asking a wording's commonest answer no more often than the next, so that guessing it earns nothing.

A short run on lopsided answers ends close to always giving the commonest, and chance decides on which side.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random

from drive_leo.evaluation.metrics.rules import rival_classes
from drive_leo.scenes import Scene
from drive_leo.training.recipe import Recipe

LEAST_SHARE = 0.2
"""Of a commonest answer's questions in each epoch, so that a very rare rival does not waste the data."""

Place = tuple[int, int]
"""A scene's index, and a question's in it."""


def _surpluses(scenes: Sequence[Scene], learnt: Sequence[Sequence[int]]) -> Iterator[tuple[list[Place], int]]:
    """The questions of each wording's commonest answer, and how many of them an epoch asks."""
    places = [(number, index) for number, indices in enumerate(learnt) for index in indices]
    questions = (scenes[number].questions[index] for number, index in places)
    classes = rival_classes([(each.question, each.answers) for each in questions])
    by_wording: dict[str, dict[str, list[Place]]] = defaultdict(lambda: defaultdict(list))
    for place, found in zip(places, classes, strict=True):
        if found:
            by_wording[found[0]][found[1]].append(place)
    for by_answer in by_wording.values():
        *_, rival, commonest = sorted(by_answer.values(), key=len)
        yield commonest, max(len(rival), math.ceil(LEAST_SHARE * len(commonest)))


class Rota:
    """Which of a file's `learnt` questions each epoch asks. Those of a commonest answer take turns."""

    def __init__(self, scenes: Sequence[Scene], learnt: Sequence[Sequence[int]], recipe: Recipe) -> None:
        self._learnt, random = learnt, Random(f"{recipe.seed}/evening")
        surpluses = _surpluses(scenes, learnt) if recipe.even_answers else ()
        self._queues = [(random.sample(places, len(places)), asked) for places, asked in surpluses]
        self.resting = sum(len(places) - asked for places, asked in self._queues)

    def asked_in(self, epoch: int) -> Sequence[Sequence[int]]:
        """For each scene, the indices of its questions."""
        resting: dict[int, set[int]] = defaultdict(set)
        for places, asked in self._queues:
            for turn in range(asked, len(places)):
                number, index = places[(epoch * asked + turn) % len(places)]
                resting[number].add(index)
        return [
            [index for index in indices if index not in resting[number]] if number in resting else indices
            for number, indices in enumerate(self._learnt)
        ]
