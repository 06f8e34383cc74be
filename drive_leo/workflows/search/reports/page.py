"""A search's one self-contained page: each event's frames, and each recording's score along a timeline."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from drive_leo.progress import clock, counted, track
from drive_leo.workflows.search.events import Event, Finding, log_odds, probability, spread
from drive_leo.workflows.search.library import Library
from drive_leo.workflows.search.reports.results import Result, video_name

EVENTS_SHOWN, _TIMELINES_SHOWN = 50, 50
_FRAMES_AN_EVENT = 4
_THUMBNAIL_SIDE = 360
_WIDTH, _HEIGHT = 600, 100


def _shown(event: Event) -> list[int]:
    """A few of the event's moments, with its peak in place of the nearest."""
    places = spread(event.places, _FRAMES_AN_EVENT)
    places[int(np.abs(np.subtract(places, event.peak_place)).argmin())] = event.peak_place
    return places


def _thumbnails(library: Library, results: Sequence[Result]) -> dict[int, str]:
    def encoded(picture: Image.Image) -> str:
        picture.save(file := io.BytesIO(), "JPEG", quality=75)
        return base64.b64encode(file.getvalue()).decode()

    events = (event for one in results for event in one.finding.events[:EVENTS_SHOWN])
    moments = sorted({moment for event in events for moment in _shown(event)})
    pictures = track(library.pictures(moments, _THUMBNAIL_SIDE), "Drawing the page", "frame", len(moments))
    return dict(zip(moments, map(encoded, pictures), strict=True))


def _timelines(library: Library, finding: Finding) -> Iterator[dict[str, Any]]:
    """Of the best recordings. Heights are log-odds on one scale, since probabilities crowd at one end."""
    heights, line = log_odds(finding.scores), float(log_odds(finding.threshold))
    best = np.maximum.reduceat(np.nan_to_num(finding.scores, nan=-1), library.starts)
    if best.max() < 0:
        return
    # A mark is a certainty, and would flatten all else.
    low, high = (float(end(np.r_[log_odds(finding.unchecked), line])) for end in (np.nanmin, np.nanmax))
    heights = heights.clip(low, high)
    events = defaultdict(list)
    for rank, event in enumerate(finding.events, 1):
        events[event.recording].append((rank, event))

    def y(height: float) -> float:
        return round(_HEIGHT * (0.95 - 0.9 * ((height - low) / (high - low) if high > low else 0.5)), 1)

    for number in sorted(np.argsort(-best, kind="stable")[: min(_TIMELINES_SHOWN, (best >= 0).sum())]):
        recording = library.recordings[number]
        name, places, times, every = recording.name, recording.moments, recording.times, recording.every
        # Each moment is a bar of its own length, so that one left out shows as a gap.
        scale = _WIDTH / (times[-1] + every)
        tops = np.full(_WIDTH, -np.inf)
        for time, height in zip(times, heights[places.start : places.stop], strict=True):
            left = min(round(time * scale), _WIDTH - 1)
            bar = tops[left : max(left + 1, round((time + every) * scale))]
            np.fmax(bar, height, out=bar)
        steps = np.flatnonzero(np.r_[True, tops[1:] != tops[:-1]])
        outline = "".join(f"H{x}V{y(tops[x]) if np.isfinite(tops[x]) else _HEIGHT}" for x in steps)
        yield {
            "name": name,
            "best": best[number],
            "length": times[-1] + every,
            "outline": f"M0 {_HEIGHT}{outline}H{_WIDTH}V{_HEIGHT}Z",
            "threshold": y(line) if 0 <= y(line) <= _HEIGHT else None,
            "events": [
                (
                    rank,
                    event,
                    round(event.start * scale, 1),
                    round((event.end - event.start + every) * scale, 1),
                )
                for rank, event in events[name]
            ],
        }


def write_page(path: Path, record: Mapping[str, Any], library: Library, results: Sequence[Result]) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"clock": clock, "probability": probability, "counted": counted}
    environment.filters["file_name"] = lambda path: Path(path).name
    source = (resources.files(__package__) / "page.jinja").read_text(encoding="utf-8")
    page = environment.from_string(source).generate(
        record=record,
        name=Path(record["source"]).name,
        results=results,
        shown=EVENTS_SHOWN,
        width=_WIDTH,
        height=_HEIGHT,
        times=library.times,
        moments_of=_shown,
        thumbnails=_thumbnails(library, results),
        timelines=partial(_timelines, library),
        video_name=video_name,
    )
    with path.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page)
