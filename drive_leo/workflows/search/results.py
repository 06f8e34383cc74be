"""What a search leaves for people and other commands: tables, scene files and the events' videos."""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from drive_leo.media import preview, video
from drive_leo.predictions import Prediction, write_predictions, write_spreadsheet
from drive_leo.progress import track
from drive_leo.scenes import Scene, write_scenes
from drive_leo.workflows.search import folder as layout
from drive_leo.workflows.search.events import EVENT_COLUMNS, Event, Finding, spread
from drive_leo.workflows.search.moments import Moments

SCORE_COLUMNS = ("question", "recording", "time", "score")
_MARGIN_SECONDS = 1.0
_SHORTLIST_HITS = 200
_CLIP_NAME = re.compile(r".*_[\d.]+s_[0-9a-f]{8}\.mp4")


def clip_name(event: Event) -> str:
    """The same in every run that finds the event."""
    question, recording = (re.sub(r"\W+", "-", text).strip("-") for text in (event.question, event.recording))
    identity = repr((event.question, event.recording, event.start, event.end))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    return f"{layout.CLIPS}/{question[:24].lower()}_{recording[-24:]}_{event.start:.10g}s_{digest}.mp4"


def write_results(folder: Path, moments: Moments, findings: Sequence[Finding], *, cut: bool) -> None:
    events = sorted((event for finding in findings for event in finding.events), key=lambda e: -e.score)
    write_spreadsheet(folder / layout.SCORES, SCORE_COLUMNS, _score_rows(moments, findings))
    write_scenes(folder / layout.SHORTLIST, moments.read(_shortlist(len(moments), findings)))
    _write_for_dashboard(folder, moments, events)
    rows = ([*event.row().values(), *[clip_name(event)] * cut] for event in events)
    write_spreadsheet(folder / layout.EVENTS, EVENT_COLUMNS + ("video",) * cut, rows)
    current = {folder / clip_name(event) for event in events}
    for path in set((folder / layout.CLIPS).glob("*.mp4")) - current:
        if _CLIP_NAME.fullmatch(path.name):
            path.unlink()
    for event in track(events if cut else (), "Saving videos", "event"):
        preview.write_scene_video(_stretch(moments, event), folder / clip_name(event))


def _score_rows(moments: Moments, findings: Sequence[Finding]) -> Iterator[tuple[str, str, float, float]]:
    for finding in findings:
        for name, places in moments.recordings.items():
            yield from ((finding.question, name, moments.times[p], float(finding.scores[p])) for p in places)


def _shortlist(count: int, findings: Sequence[Finding]) -> list[int]:
    """Hits, and as many other moments: an even sample of the footage would hold few of a rare thing."""
    chosen: set[int] = set()
    other = np.ones(count, bool)
    for finding in findings:
        hits = [place for event in finding.events for place in event.places]
        chosen.update(spread(hits, _SHORTLIST_HITS))
        other[hits] = False
    others = np.flatnonzero(other)
    return sorted(chosen.union(int(others[index]) for index in spread(range(len(others)), len(chosen))))


def _write_for_dashboard(folder: Path, moments: Moments, events: Sequence[Event]) -> None:
    """A scene for each peak, with the questions that peak there, which plays their whole events."""
    peaks: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        peaks[event.peak_place].append(event)
    scenes, answers = [], []
    for scene, found in zip(moments.read(peaks), peaks.values(), strict=True):
        by_text = {question.question: question for question in scene.questions}
        questions = tuple(by_text[event.question] for event in found)
        recording = scene.recording and replace(
            scene.recording,
            start=min(scene.recording.start, *(event.start for event in found)),
            end=max(event.end for event in found),
        )
        scenes.append(replace(scene, questions=questions, recording=recording))
        answers += [
            Prediction(scene.id, question.id, "Yes" if event.above_threshold else "No", event.score)
            for question, event in zip(questions, found, strict=True)
        ]
    write_scenes(folder / layout.EVENT_SCENES, scenes)
    write_predictions(folder / layout.EVENT_PREDICTIONS, answers)


def _stretch(moments: Moments, event: Event) -> Scene:
    """The event as one scene, with a little of its recording on each side."""
    start, end = event.start - _MARGIN_SECONDS, event.end + _MARGIN_SECONDS
    within = moments.recordings[event.recording]
    first = bisect_left(moments.times, start, within.start, within.stop)
    clips = list(moments.read(range(first, bisect_right(moments.times, end, first, within.stop))))
    frames = tuple(dict.fromkeys(frame for clip in clips for frame in clip.frames if frame.time >= start))
    recording = clips[0].recording
    if recording:
        recording = replace(recording, start=max(0.0, start), end=min(end, video.probe(recording.path).last))
    return replace(clips[0], frames=frames, recording=recording)
