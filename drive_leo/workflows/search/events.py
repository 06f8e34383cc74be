"""From each moment's probability of yes to events: the footage's own threshold, and joining the hits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drive_leo.progress import counted

Scores = NDArray[np.float64]

EVENT_COLUMNS = ("question", "recording", "start", "end", "peak", "score", "above_threshold")
BEST_FEW = 5
# The rest are in log-odds, where a model's lean to yes or no is only a shift.
_OUTLIER_DEVIATIONS = 3.5
_LEAST_DEVIATION = 0.5  # A long standstill scores alike throughout, which must not make all else stand out.
_EDGE = 1e-7  # Single precision rounds what is nearer than this to 1.


@dataclass(frozen=True)
class Event:
    """Times are seconds into the recording, of its first, last and best moment, and places their numbers."""

    question: str
    recording: str
    start: float
    end: float
    peak: float
    score: float
    above_threshold: bool
    places: range
    peak_place: int

    @property
    def stretch(self) -> str:
        return " to ".join(dict.fromkeys(map(clock, (self.start, self.end))))

    def row(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in EVENT_COLUMNS}


@dataclass(frozen=True, eq=False)
class Finding:
    """A question's events, best first. Where no moment reaches the threshold, they are the best few."""

    question: str
    scores: Scores
    threshold: float
    threshold_given: bool
    events: tuple[Event, ...]

    @property
    def found(self) -> bool:
        return self.events[0].above_threshold

    def summary(self) -> dict[str, Any]:
        return {
            "question": self.question,
            "threshold": self.threshold,
            "threshold_given": self.threshold_given,
            "hits": int((self.scores >= self.threshold).sum()),
            "found": len(self.events) * self.found,
        }

    def verdict(self) -> str:
        origin = "as given" if self.threshold_given else "set from this footage's scores"
        threshold = f"the threshold of {probability(self.threshold)}, {origin}"
        if self.found:
            hits = f"{self.summary()['hits']:,} of {counted(len(self.scores), 'moment')}"
            return f"{counted(len(self.events), 'event')}: {hits} reached {threshold}."
        return (
            f"Nothing stands out: scores run from {probability(self.scores.min())} to "
            f"{probability(self.scores.max())}, and none reached {threshold}. The best few are listed anyway."
        )


def log_odds(scores: ArrayLike) -> Scores:
    inside = np.clip(np.asarray(scores, np.float64), _EDGE, 1 - _EDGE)
    return np.asarray(np.log(inside / (1 - inside)))


def own_threshold(scores: Scores) -> float:
    """Between two groups of scores where there are two, and else far enough above the usual to be rare."""
    values = np.sort(log_odds(scores))
    line = _between_groups(values)
    if line is None:
        usual = float(np.median(values))
        deviation = 1.4826 * float(np.median(np.abs(values - usual)))
        line = usual + _OUTLIER_DEVIATIONS * max(deviation, _LEAST_DEVIATION)
    return 1 / (1 + math.exp(-line))


def _between_groups(rising: Scores) -> float | None:
    """Otsu's split, if its two sides lie further apart than the halves of one crowd would."""
    count = len(rising)
    if count < 2:
        return None
    # A few very low scores, as of blurred frames, are no group.
    values = np.maximum(rising, rising[count // 20])
    below, sums = np.arange(1, count), np.cumsum(values)
    gaps = (sums[-1] - sums[:-1]) / (count - below) - sums[:-1] / below
    split = int(np.argmax(below * (count - below) * gaps**2)) + 1
    low, high, gap = values[:split], values[split:], gaps[split - 1]
    within = math.sqrt((len(low) * low.var() + len(high) * high.var()) / count)
    # Halving a normal crowd gives 2.65 deviations, a flat one 3.46, and a few scores more by chance.
    apart = gap >= (3.6 + 10 / count) * max(within, _LEAST_DEVIATION / 2)
    # Over two thirds of the footage is a hit only if the model says yes to it, and no to the rest.
    credible = len(high) <= 2 * len(low) or low.mean() < 0 < high.mean()
    return float(low[-1] + high[0]) / 2 if apart and credible else None


def find_events(
    question: str,
    scores: Scores,
    times: Sequence[float],
    recordings: Mapping[str, range],
    threshold: float | None,
    reach: float,
) -> Finding:
    """Hits of one recording that are at most `reach` seconds apart are one event."""
    level = own_threshold(scores) if threshold is None else threshold
    reach += 0.0015  # Times are rounded to a millisecond.

    def event(recording: str, first: int, last: int) -> Event:
        peak = first + int(scores[first : last + 1].argmax())
        stretch, score = (times[first], times[last], times[peak]), float(scores[peak])
        return Event(question, recording, *stretch, score, score >= level, range(first, last + 1), peak)

    def runs(places: range) -> Iterator[tuple[int, int]]:
        hits = places.start + np.flatnonzero(scores[places.start : places.stop] >= level)
        for run in np.split(hits, np.flatnonzero(np.diff([times[hit] for hit in hits]) > reach) + 1):
            if len(run):
                yield int(run[0]), int(run[-1])

    def summits(places: range) -> list[tuple[int, int]]:
        own = scores[places.start : places.stop]
        tops = np.flatnonzero(np.r_[True, own[1:] > own[:-1]] & np.r_[own[:-1] >= own[1:], True])
        return [(places[top], places[top]) for top in tops[np.argsort(-own[tops], kind="stable")[:BEST_FEW]]]

    find, limit = (runs, None) if scores.max() >= level else (summits, BEST_FEW)
    events = (event(name, *run) for name, places in recordings.items() for run in find(places))
    best = tuple(sorted(events, key=lambda one: -one.score)[:limit])
    return Finding(question, scores, level, threshold is not None, best)


def spread(places: Sequence[int], count: int) -> list[int]:
    """Up to `count` of the places, evenly spaced from the first to the last."""
    return [places[round(at)] for at in np.linspace(0, len(places) - 1, min(count, len(places)))]


def clock(seconds: float) -> str:
    """`1:23`, `1:23.5` or `1:01:23`."""
    minutes, rest = divmod(round(seconds, 2), 60)
    hours, minutes = divmod(int(minutes), 60)
    text = f"{hours}:{minutes:02d}:{rest:05.2f}" if hours else f"{minutes}:{rest:05.2f}"
    return text.rstrip("0").rstrip(".")


def probability(value: float) -> str:
    """With enough digits to tell apart the scores of a model that leans far to one side."""
    edge = min(value, 1 - value)
    return f"{value:.{min(8, max(3, 1 - math.floor(math.log10(edge)))) if edge > 0 else 3}f}"
