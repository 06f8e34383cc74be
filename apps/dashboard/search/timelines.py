"""Each recording's scores over its time, as bars."""

from typing import NamedTuple

import numpy as np

from drive_leo.workflows.search.events import Finding
from drive_leo.workflows.search.library import Library
from drive_leo.workflows.search.recordings import Recording

_MOST_RECORDINGS = 50
_MOST_BARS = 300
_HEIGHT = 100


class Timeline(NamedTuple):
    """`under` and `over` are SVG paths, for the bars on each side of the cut-off, in a square of 100."""

    recording: str
    seconds: float
    every: float
    under: str
    over: str


def span(recording: Recording) -> float:
    """The seconds that its timeline covers. A moment's bar lasts until the next moment."""
    return recording.times[-1] + recording.every


def timelines(library: Library, finding: Finding) -> tuple[list[Timeline], float, int]:
    """Of the best recordings, in their own order; the cut-off's height; and how many more there are."""
    scores = np.nan_to_num(finding.scores)
    best = np.argsort(-np.maximum.reduceat(scores, library.starts), kind="stable")
    drawn = []
    for recording in (library.recordings[place] for place in sorted(best[:_MOST_RECORDINGS])):
        own, seconds = slice(recording.moments.start, recording.moments.stop), span(recording)
        bars = np.zeros(min(_MOST_BARS, round(seconds / recording.every)))
        # A bar has the best of its moments, so that a short event shows in a long recording.
        places = ((library.times[own] + recording.every / 2) / seconds * len(bars)).astype(int)
        np.maximum.at(bars, places, scores[own])
        sides, width = ["", ""], 100 / len(bars)
        for place, score in enumerate(bars.tolist()):
            if height := round(_HEIGHT * score):
                sides[score >= finding.threshold] += (
                    f"M{place * width:.2f} 100v-{height}h{width:.2f}v{height}z"
                )
        drawn.append(Timeline(recording.name, seconds, recording.every, *sides))
    return drawn, _HEIGHT * (1 - finding.threshold), len(best) - len(drawn)
