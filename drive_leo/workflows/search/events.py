"""From each moment's score to events: runs of moments that reach the cut-off."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drive_leo.progress import clock, counted
from drive_leo.workflows.search.library import Library

Scores = NDArray[np.float64]

EVENT_COLUMNS = ("question", "recording", "start", "end", "peak", "score", "above_threshold")
CUT_OFF = 0.5
BEST_FEW = 5
_WORTH_CHECKING = 0.05
_APART = 2  # So many moments on each side of one that is listed say nothing new.
_EDGE = 1e-7  # Single precision rounds what is nearer than this to 1.


@dataclass(frozen=True)
class Event:
    """Times are seconds into the recording, of its first, last and best moment, and places their numbers.

    `file` is the best moment's image, in a folder of images.
    """

    question: str
    recording: str
    start: float
    end: float
    peak: float
    score: float
    above_threshold: bool
    places: range
    peak_place: int
    file: str | None = None

    @property
    def stretch(self) -> str:
        return " to ".join(dict.fromkeys(map(clock, (self.start, self.end))))

    def row(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in EVENT_COLUMNS + ("file",) * bool(self.file)}


@dataclass(frozen=True, eq=False)
class Finding:
    """A question's events, best first, of which `count` reach the threshold. An unscored moment has NaN.

    `checks` holds the answering model's P(yes) by moment, `unchecked` the scores without them, and `marks`
    how many of a person's answers were learnt from.
    """

    question: str
    scores: Scores
    threshold: float
    threshold_given: bool
    events: tuple[Event, ...]
    count: int
    unchecked: Scores
    checks: Mapping[int, float] = field(default_factory=dict)
    marks: int = 0

    @property
    def found(self) -> bool:
        return self.count > 0

    def candidates(self, most: int) -> list[int]:
        """The moments on which an answering model's time is best spent, the likeliest first."""
        likely = np.flatnonzero(self.unchecked >= min(_WORTH_CHECKING, self.threshold))
        return list(map(int, _best(self.unchecked, likely, most)))

    def summary(self) -> dict[str, Any]:
        return {
            "question": self.question,
            "threshold": self.threshold,
            "threshold_given": self.threshold_given,
            "hits": int((self.scores >= self.threshold).sum()),
            "found": self.count,
            "checked": len(self.checks),
            "marks": self.marks,
        }

    def verdict(self) -> str:
        scored, cut_off = self.scores[~np.isnan(self.scores)], f"the cut-off of {self.threshold:.6g}"
        notes = [f"Learnt from {counted(self.marks, 'mark')}."] * bool(self.marks)
        notes += [f"The answering model checked {counted(len(self.checks), 'moment')}."] * bool(self.checks)
        if unscored := len(self.scores) - len(scored):
            notes.append(f"{counted(unscored, 'moment')} had no score.")
        if self.found:
            hits = f"{self.summary()['hits']:,} of {counted(len(scored), 'moment')}"
            notes.insert(0, f"{counted(self.count, 'event')}: {hits} reached {cut_off}.")
        elif len(scored):
            best = f"the best score is {probability(scored.max())}, under {cut_off}"
            notes.insert(0, f"Nothing found: {best}. The nearest few are listed anyway.")
        return " ".join(notes)


def log_odds(scores: ArrayLike) -> Scores:
    inside = np.clip(np.asarray(scores, np.float64), _EDGE, 1 - _EDGE)
    return np.asarray(np.log(inside / (1 - inside)))


def chances(odds: ArrayLike) -> Scores:
    """The inverse of `log_odds`."""
    return np.asarray(1 / (1 + np.exp(-np.clip(np.asarray(odds, np.float64), -700, 700))))


def _best(scores: Scores, among: NDArray[np.intp], most: int) -> NDArray[np.intp]:
    if len(among) > most > 0:
        among = among[scores[among] >= np.partition(scores[among], -most)[-most]]
    return among.take(np.argsort(-scores[among], kind="stable")[:most])


def find_events(
    question: str,
    scores: Scores,
    library: Library,
    threshold: float,
    gap: float | None = None,
    *,
    limit: int | None = None,
    at_least: int = 0,
) -> tuple[tuple[Event, ...], int]:
    """The best `limit` events, then moments under the threshold up to `at_least`; and the events' count.

    Hits are one event across `gap` seconds of misses, and by default across one moment.
    """

    def event(first: int, last: int) -> Event:
        peak = first + int(np.nanargmax(scores[first : last + 1]))
        start, end, best = map(float, library.times[[first, last, peak]])
        name, score = library.recording_of(peak).name, float(scores[peak])
        where = range(first, last + 1), peak, library.file(peak)
        return Event(question, name, start, end, best, score, score >= threshold, *where)

    hits = np.flatnonzero(scores >= threshold)
    owners = library.starts.searchsorted(hits, "right") - 1
    every = np.array([one.every for one in library.recordings])[owners]
    reach = every + (every if gap is None else gap) + 0.0015  # Times are rounded to a millisecond.
    opens = np.ones(len(hits), bool)
    opens[1:] = (np.diff(owners) > 0) | (np.diff(library.times[hits]) > reach[1:])
    firsts, lasts = hits[opens], hits[np.roll(opens, -1)]
    peaks = np.maximum.reduceat(scores[hits], np.flatnonzero(opens)) if len(hits) else scores[:0]
    events = [event(int(firsts[run]), int(lasts[run])) for run in np.argsort(-peaks, kind="stable")[:limit]]

    if (wanted := min(at_least, at_least if limit is None else limit) - len(events)) > 0:
        free = ~np.isnan(scores)
        for one in events:
            free[_around(one.places, library)] = False
        for place in map(int, _best(scores, np.flatnonzero(free), wanted * (2 * _APART + 1))):
            if free[place] and wanted:
                events.append(event(place, place))
                free[_around(events[-1].places, library)] = False
                wanted -= 1
    return tuple(events), len(firsts)


def _around(places: range, library: Library) -> slice:
    within = library.recording_of(places.start).moments
    return slice(max(within.start, places.start - _APART), min(within.stop, places.stop + _APART))


def spread(places: "range | NDArray[np.intp]", count: int) -> list[int]:
    """Up to `count` of the places, evenly spaced from the first to the last."""
    return [int(places[round(at)]) for at in np.linspace(0, len(places) - 1, min(count, len(places)))]


def probability(value: float) -> str:
    """With enough digits to tell apart the scores of a model that leans far to one side."""
    edge = min(value, 1 - value)
    return f"{value:.{min(8, max(3, 1 - math.floor(math.log10(edge)))) if edge > 0 else 3}f}"
