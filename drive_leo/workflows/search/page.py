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

from drive_leo.media.preview import cover_frame, thumbnail
from drive_leo.progress import counted
from drive_leo.storage.files import replacing
from drive_leo.workflows.search import folder as layout
from drive_leo.workflows.search.events import Event, Finding, clock, log_odds, probability, spread
from drive_leo.workflows.search.moments import Moments
from drive_leo.workflows.search.results import clip_name

EVENTS_SHOWN = 100
_FRAMES_AN_EVENT = 4
_THUMBNAIL_SIDE = 360
_WIDTH, _HEIGHT = 600, 100


def _frames(moments: Moments, event: Event) -> Iterator[dict[str, Any]]:
    """A few of the event's moments, with its peak in place of the nearest."""
    places = spread(event.places, _FRAMES_AN_EVENT)
    places[int(np.abs(np.subtract(places, event.peak_place)).argmin())] = event.peak_place
    for place, scene in zip(places, moments.read(places), strict=True):
        picture = io.BytesIO()
        thumbnail(cover_frame(scene.frames).path, _THUMBNAIL_SIDE).save(picture, "JPEG", quality=75)
        yield {
            "place": place,
            "time": moments.times[place],
            "data": base64.b64encode(picture.getvalue()).decode(),
        }


def _timelines(moments: Moments, finding: Finding, every: float) -> Iterator[dict[str, Any]]:
    """Heights are log-odds, on one scale for all recordings, since probabilities crowd at one end."""
    heights, line = log_odds(finding.scores), float(log_odds(finding.threshold))
    low, high = float(heights.min()), float(heights.max())
    events = defaultdict(list)
    for rank, event in enumerate(finding.events, 1):
        events[event.recording].append((rank, event))

    def y(height: float) -> float:
        return round(_HEIGHT * (0.95 - 0.9 * ((height - low) / (high - low) if high > low else 0.5)), 1)

    for name, places in moments.recordings.items():
        times = np.asarray(moments.times[places.start : places.stop])
        # Each moment is a bar of its own length, so that one left out shows as a gap.
        scale = _WIDTH / (times[-1] + every)
        tops = np.full(_WIDTH, -np.inf)
        for time, height in zip(times, heights[places.start : places.stop], strict=True):
            left = min(round(time * scale), _WIDTH - 1)
            bar = tops[left : max(left + 1, round((time + every) * scale))]
            np.maximum(bar, height, out=bar)
        steps = np.flatnonzero(np.r_[True, tops[1:] != tops[:-1]])
        outline = "".join(f"H{x}V{y(tops[x]) if np.isfinite(tops[x]) else _HEIGHT}" for x in steps)
        yield {
            "name": name,
            "best": finding.scores[places.start : places.stop].max(),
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


def write_page(
    folder: Path, record: Mapping[str, Any], moments: Moments, findings: Sequence[Finding], *, cut: bool
) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"clock": clock, "probability": probability, "counted": counted}
    source = (resources.files(__package__) / "page.jinja").read_text(encoding="utf-8")
    page = environment.from_string(source).generate(
        record=record,
        name=Path(record["source"]).name,
        findings=findings,
        shown=EVENTS_SHOWN,
        width=_WIDTH,
        height=_HEIGHT,
        frames=partial(_frames, moments),
        timelines=partial(_timelines, moments, every=record["cutting"]["every"]),
        clip_name=clip_name if cut else None,
    )
    with replacing(folder / layout.PAGE) as path, path.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page)
