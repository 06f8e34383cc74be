"""From the index's vectors, a person's marks and a model's checks to each moment's log-odds."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drive_leo.workflows.search.events import Scores, chances, log_odds
from drive_leo.workflows.search.index import Vectors
from drive_leo.workflows.search.marks import Mark

if TYPE_CHECKING:
    from drive_leo.workflows.search.embedder import Embedder

_SLOPE, _PHRASE_COSINE, _PICTURE_COSINE, _SAME_COSINE = 100.0, 0.09, 0.9, 0.98
_CHECK_WEIGHT = 0.5


class Target(NamedTuple):
    """A picture's log-odds are its best region's product with `direction`, plus `bias`."""

    direction: NDArray[np.float32]
    bias: float

    def odds(self, vectors: Vectors) -> Scores:
        return np.asarray((vectors.astype(np.float32) @ self.direction).max(axis=-1) + self.bias, np.float64)


def of_phrase(embedder: "Embedder", phrase: str) -> Target:
    return Target(_SLOPE * embedder.embed_phrases([phrase])[0], -_SLOPE * _PHRASE_COSINE)


def of_picture(vectors: Vectors) -> Target:
    return Target(_SLOPE / 2 * vectors[0].astype(np.float32), -_SLOPE / 2 * _PICTURE_COSINE)


def learnt(target: Target, shown: Vectors, right: NDArray[np.bool_]) -> Target:
    """Toward the marked pictures that were right, and away from the others."""
    views = shown.astype(np.float32).reshape(len(shown), -1, shown.shape[-1])
    best = views[np.arange(len(views)), (views @ target.direction).argmax(axis=1)]
    for _ in range(50):
        error = right - chances(best @ target.direction + target.bias)
        target = Target(
            (target.direction + error @ (best - best.mean(0)) / 2).astype(np.float32), target.bias
        )
        target = target._replace(bias=target.bias + float(error.mean()) / 10)
    return target


def shifted_to_marks(answers: Scores, marks: Sequence[Mark]) -> Scores:
    """A model's lean to yes or to no is a shift of its log-odds, which the marks take out."""
    placed = [mark for mark in marks if mark.moment is not None and not np.isnan(answers[mark.moment])]
    if not placed:
        return answers.copy()
    odds, right = (
        log_odds([answers[mark.moment] for mark in placed]),
        np.array([mark.right for mark in placed]),
    )
    shifts = np.linspace(-16, 16, 641)
    losses = np.logaddexp(0, np.where(right, -1, 1) * (odds + shifts[:, None])).sum(axis=1) + shifts**2 / 32
    return chances(log_odds(answers) + shifts[losses.argmin()])


def with_checks(odds: Scores, checks: Mapping[int, float]) -> Scores:
    joined = odds.copy()
    joined[list(checks)] += _CHECK_WEIGHT * log_odds(list(checks.values())).clip(-6, 6)
    return joined


def look_the_same(one: Vectors, other: Vectors) -> bool:
    return bool((one.astype(np.float32) * other).sum(axis=-1).min() >= _SAME_COSINE)
