"""From the index's vectors, a person's marks and a model's checks to each moment's log-odds.

The constants were set on two drives, for SigLIP 2 base. None is about a thing to find.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drive_leo.workflows.search.events import Scores, chances, log_odds
from drive_leo.workflows.search.index import Vectors
from drive_leo.workflows.search.marks import Mark

if TYPE_CHECKING:
    from drive_leo.workflows.search.embedder import Embedder

_VIEWS = 3  # A picture's first vectors. Any others are of regions of its halves.
_SLOPE = 100.0  # Log-odds for a cosine of 1.
_REGIONS_SHARE, _BACKGROUND_SHARE, _PHRASE_CUT_OFF = 0.6, 0.8, 0.121
_VAGUE_GAIN, _STREET_LOSS = 0.28, 0.2
_PICTURE_SLOPE, _PICTURE_CUT_OFF, _SAME_COSINE = 50.0, 0.93, 0.97
_MARGIN, _RIDGE, _FOLDS = 3.5, 0.15, 10
_INDEX_LEAN, _MODEL_LEAN = 2.0, 4.0  # Deviations of how far each one's log-odds are off, before any mark.
_CHECK_WEIGHT = 0.5

_VAGUE = ("a photo", "an object", "a thing", "an image", "something")
_STREET = (
    "a road",
    "a street",
    "a city street",
    "a dashcam view of a road",
    "an empty road",
    "a street corner",
)
_BACKGROUND = (
    *(*_STREET, *_VAGUE[:2], "asphalt", "a sidewalk", "a building", "a house", "a wall", "a window"),
    *("the sky", "clouds", "trees", "grass", "a shadow", "a pole"),
)


class Target(NamedTuple):
    """A picture's log-odds are `bias`, and a share of the best product with `direction` in each group."""

    direction: Vectors
    bias: float
    groups: Sequence[tuple[slice, float]] = ((slice(None), 1.0),)

    def odds(self, products: NDArray[np.float32]) -> Scores:
        """Of [..., regions] products."""
        best = (share * products[..., group].max(axis=-1).astype(np.float64) for group, share in self.groups)
        return np.asarray(sum(best) + self.bias)


class Phrases:
    """Makes the targets of phrases, which are set against what any street would match."""

    def __init__(self, embedder: "Embedder") -> None:
        self._embed, texts = embedder.embed_phrases, list(dict.fromkeys(_BACKGROUND + _VAGUE))
        vectors = dict(zip(texts, self._embed(texts), strict=True))
        vague, street, self._background = (
            np.mean([vectors[text] for text in each], axis=0) for each in (_VAGUE, _STREET, _BACKGROUND)
        )
        # A general word matches even its own thing weakly, and a phrase about roads matches any road.
        self._lean = _VAGUE_GAIN * vague - _STREET_LOSS * street
        share = _REGIONS_SHARE * (embedder.regions > _VIEWS)
        groups = (slice(_VIEWS), 1 - share), (slice(_VIEWS, None), share)
        self._groups = [group for group in groups if group[1]]

    def target(self, phrase: str) -> Target:
        wordings = [re.sub("^(an?|the) ", "", phrase), f"a low resolution photo of {phrase}."]
        vector = self._embed(wordings).sum(axis=0)
        vector /= np.linalg.norm(vector)
        bias = float(vector @ self._lean) - _PHRASE_CUT_OFF
        return Target(_SLOPE * (vector - _BACKGROUND_SHARE * self._background), _SLOPE * bias, self._groups)


def of_picture(vectors: Vectors) -> Target:
    return Target(_PICTURE_SLOPE * vectors[0], -_PICTURE_SLOPE * _PICTURE_CUT_OFF)


def learnt(target: Target, shown: Vectors, right: NDArray[np.bool_]) -> Target:
    """Ridge regression of what the target got wrong on the marked [marks, cameras, regions, width].

    The cut-off then moves to where it suits each mark as scored by a target that had not learnt that one.
    """
    rows, products = np.arange(len(shown)), shown @ target.direction
    cameras = target.odds(products).argmax(axis=1)
    own, products = shown[rows, cameras], products[rows, cameras]
    centre = sum(share * own[:, group].mean(axis=(0, 1)) for group, share in target.groups)
    best = sum(
        share * own[:, group][rows, products[:, group].argmax(axis=1)] for group, share in target.groups
    )
    features, odds = np.asarray(best - centre), target.odds(products)
    # A right one pulls even if it scored well, since it shows how the thing looks in this footage.
    errors = np.where(right, np.maximum(_MARGIN - odds, _MARGIN / 2), np.minimum(-_MARGIN - odds, 0))

    def fitted(among: NDArray[np.bool_]) -> Target:
        left, sizes, axes = np.linalg.svd(features[among], full_matrices=False)
        change = (axes.T @ (sizes / (sizes**2 + _RIDGE) * (left.T @ errors[among]))).astype(np.float32)
        return Target(target.direction + change, target.bias - float(change @ centre), target.groups)

    for fold in range(min(_FOLDS, len(rows)) if len(rows) > 1 else 0):
        other = fitted(~(held := rows % _FOLDS == fold))
        odds[held] = other.odds(shown[held] @ other.direction).max(axis=1)
    whole = fitted(rows >= 0)
    return whole._replace(bias=whole.bias + _shift(odds, right, _INDEX_LEAN))


def _shift(odds: Scores, right: NDArray[np.bool_], deviation: float) -> float:
    """The likeliest amount to add to all log-odds."""
    shifts = np.linspace(-24, 24, 961)
    losses = np.logaddexp(0, np.where(right, -1, 1) * (odds + shifts[:, None])).sum(axis=1)
    return float(shifts[(losses + (shifts / deviation) ** 2 / 2).argmin()])


def shifted_to_marks(answers: Scores, marks: Sequence[Mark]) -> Scores:
    """A model's lean to yes or to no is a shift of its log-odds, which the marks take out."""
    said = {one.moment: one.right for one in marks if one.moment is not None and answers[one.moment] >= 0}
    if not said:
        return answers.copy()
    odds = log_odds(answers)
    return chances(odds + _shift(odds[list(said)], np.array(list(said.values())), _MODEL_LEAN))


def with_checks(odds: Scores, checks: Mapping[int, float]) -> Scores:
    joined = odds.copy()
    joined[list(checks)] += _CHECK_WEIGHT * log_odds(list(checks.values())).clip(-6, 6)
    return joined


def look_the_same(one: Vectors, other: Vectors) -> bool:
    return bool((one * other)[:, :_VIEWS].sum(axis=-1).min() >= _SAME_COSINE)
