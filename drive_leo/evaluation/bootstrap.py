"""Metrics as functions of how often each question counts, and their intervals from resampling scenes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drive_leo.errors import DriveLeoError

RESAMPLES = 2000
MAX_RESAMPLES = 100_000
_CELLS_AT_ONCE = 2_000_000

Array = NDArray[np.float64]
Interval = tuple[float, float] | None
Estimator = Callable[[Array], Array]


@dataclass(frozen=True)
class Measure:
    """`combine(weights[draws, questions], statistics[questions, k])` gives each draw's score, or NaN."""

    statistics: Array
    combine: Callable[[Array, Array], Array]

    def __call__(self, weights: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.combine(weights, self.statistics)

    def of(self, rows: Sequence[int]) -> "Measure":
        """The same metric on some of the questions."""
        return Measure(self.statistics[list(rows)], self.combine)

    @property
    def counted(self) -> int:
        """How many questions have a value."""
        return int((~np.isnan(self.statistics[:, 0])).sum())

    @cached_property
    def value(self) -> float | None:
        value = float(self(np.ones((1, len(self.statistics))))[0])
        return None if np.isnan(value) else value


def weighted_mean(weights: Array, statistics: Array) -> Array:
    """Of the first column, where it is not NaN. A second gives the questions weights of their own."""
    counts = ~np.isnan(statistics[:, 0]) * (statistics[:, 1] if statistics.shape[1] > 1 else 1.0)
    mean: Array = (weights @ np.where(counts, statistics[:, 0] * counts, 0)) / (weights @ counts)
    return mean


def spread(values: ArrayLike, rows: Sequence[int], count: int, fill: float = np.nan) -> Array:
    """Values, or rows of them, for some of `count` questions."""
    filled = np.full((count, *np.shape(values)[1:]), fill)
    filled[list(rows)] = values
    return filled


def mean_of(values: ArrayLike | Sequence[float | None], scale: float = 100) -> Measure:
    """The mean over the questions that have a value; the others hold None or NaN."""
    return Measure(scale * np.array(values, dtype=np.float64)[:, None], weighted_mean)


@dataclass(frozen=True)
class Bootstrap:
    """Questions about one scene err together, so whole scenes are drawn."""

    resamples: int = RESAMPLES
    seed: int = 0

    def __post_init__(self) -> None:
        if not 100 <= self.resamples <= MAX_RESAMPLES:
            raise DriveLeoError(f"--resamples is {self.resamples}; give 100 to {MAX_RESAMPLES:,}.")
        if self.seed < 0:
            raise DriveLeoError(f"--seed is {self.seed}; give 0 or more.")

    def _weights(self, scene_ids: Sequence[str]) -> Iterator[Array]:
        names, scene_of = np.unique(np.array(scene_ids, dtype=object), return_inverse=True)
        generator = np.random.default_rng(self.seed)
        step = max(1, _CELLS_AT_ONCE // len(scene_ids))
        for start in range(0, self.resamples, step):
            draws = generator.integers(len(names), size=(min(step, self.resamples - start), len(names)))
            counts = np.array([np.bincount(draw, minlength=len(names)) for draw in draws], dtype=np.float64)
            yield np.take(counts, scene_of, axis=1)

    def intervals(self, scene_ids: Sequence[str], metrics: Sequence[Estimator]) -> list[Interval]:
        """Each metric's 95% percentile interval, all from the same draws. One scene gives none."""
        if len(set(scene_ids)) < 2 or not metrics:
            return [None] * len(metrics)
        draws = np.hstack([[metric(weights) for metric in metrics] for weights in self._weights(scene_ids)])
        return [_middle(scores[~np.isnan(scores)]) for scores in draws]


def _middle(scores: Array) -> Interval:
    if not len(scores):
        return None
    low, high = np.percentile(scores, (2.5, 97.5))
    return float(low), float(high)


def difference(a: Estimator, b: Estimator) -> Estimator:
    """B − A on the same draw of scenes, which is what makes a bootstrap paired."""
    return lambda weights: b(weights) - a(weights)
