"""What a search leaves for people and other commands: tables and scene files."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drive_leo.predictions import Prediction, details_path, format_details, format_rows, write_spreadsheet
from drive_leo.progress import track
from drive_leo.scenes import Question, Scene, write_scenes
from drive_leo.storage.files import write_text
from drive_leo.storage.outputs import Claim
from drive_leo.workflows.search import folder as layout
from drive_leo.workflows.search.events import EVENT_COLUMNS, Event, Finding, spread
from drive_leo.workflows.search.folder import Asked
from drive_leo.workflows.search.library import Library
from drive_leo.workflows.search.marks import Mark
from drive_leo.workflows.search.searched import Searched

SCORE_COLUMNS = ("question", "recording", "time", "score")
TEACHER = "search"
_EVENT_SCENES = 200
_SHORTLIST_HITS = 200
_SURE_NO = 0.25


class Result(NamedTuple):
    asked: Asked
    question: Question
    finding: Finding
    marks: Sequence[Mark]

    @classmethod
    def of(cls, searched: Searched, asked: Asked) -> "Result":
        return cls(asked, searched.question(asked), searched.rank(asked), searched.marks(asked.marks, asked))


def video_name(event: Event) -> str:
    """The same in every run that finds the event."""
    question, recording = (re.sub(r"\W+", "-", text).strip("-") for text in (event.question, event.recording))
    identity = repr((event.question, event.recording, event.start, event.end))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    return f"{layout.CLIPS}/{question[:24].lower()}_{recording[-24:]}_{event.start:.10g}s_{digest}.mp4"


def write_results(outputs: Claim, library: Library, results: Sequence[Result]) -> None:
    _write_tables(outputs, library, results)
    peaks: dict[int, dict[Question, Event]] = defaultdict(dict)
    for result in results:
        for event in result.finding.events[:_EVENT_SCENES]:
            peaks[event.peak_place][result.question] = event
    worded = [result for result in results if not result.asked.like]
    labels: dict[int, dict[str, Question]] = defaultdict(dict)
    listed: set[int] = set()
    for result in worded:
        listed.update(own := _shortlist(result.finding))
        for moment, question in _labels(result, own).items():
            labels[moment][question.id] = question
    frames, needed = outputs.folder / layout.FRAMES, sorted({*peaks, *listed, *labels})
    cut = track(library.scenes(needed, frames), "Saving frames", "moment", len(needed))
    scenes = dict(zip(needed, cut, strict=True))

    questions = _distinct(result.question for result in worded)
    write_scenes(
        outputs.path(layout.SHORTLIST), (replace(scenes[m], questions=questions) for m in sorted(listed))
    )
    if labels:
        labelled = (replace(scenes[m], questions=tuple(labels[m].values())) for m in sorted(labels))
        write_scenes(outputs.path(layout.LABELLED), labelled)
    _write_peaks(outputs, library, peaks, scenes)
    if passes := [result for result in results if result.asked.every_moment]:
        scored = np.flatnonzero(~np.isnan([result.finding.scores for result in passes]).all(axis=0))
        every = (replace(scene, questions=questions) for scene in library.scenes(scored, frames))
        write_scenes(outputs.path(layout.MOMENTS), every)


def _distinct(questions: Iterable[Question]) -> tuple[Question, ...]:
    """A phrase and its question are one."""
    return tuple({question.id: question for question in questions}.values())


def _write_tables(outputs: Claim, library: Library, results: Sequence[Result]) -> None:
    named = any(not one.video and one.cameras[0].shown_at for one in library.recordings)
    files = [library.file(moment) or "" for moment in range(len(library) * named)]

    def scores() -> Iterator[tuple[object, ...]]:
        for result in track(results, "Writing scores", "question"):
            values = result.finding.scores.tolist()
            for one in library.recordings:
                for moment, time in zip(one.moments, one.times, strict=True):
                    if values[moment] == values[moment]:
                        yield (
                            result.asked.question,
                            one.name,
                            time,
                            values[moment],
                            *files[moment : moment + 1],
                        )

    write_spreadsheet(outputs.path(layout.SCORES), SCORE_COLUMNS + ("file",) * named, scores())
    cut = any(result.asked.cut for result in results)
    rows = [
        [getattr(event, name) for name in EVENT_COLUMNS]
        + [video_name(event) * result.asked.cut] * cut
        + [event.file or ""] * named
        for result in results
        for event in result.finding.events
    ]
    rows.sort(key=lambda row: -row[EVENT_COLUMNS.index("score")])
    write_spreadsheet(outputs.path(layout.EVENTS), EVENT_COLUMNS + ("video",) * cut + ("file",) * named, rows)


def _shortlist(finding: Finding) -> list[int]:
    """Hits, and as many other moments: an even sample of the footage would hold few of a rare thing."""
    hit = finding.scores >= finding.threshold
    if not finding.found:
        hit[[event.peak_place for event in finding.events]] = True
    hits = spread(np.flatnonzero(hit), _SHORTLIST_HITS)
    # All questions draw on the same few, so that few frames are saved.
    shared = np.array(spread(np.flatnonzero(~np.isnan(finding.scores)), 2 * _SHORTLIST_HITS), np.intp)
    return sorted(hits + spread(shared[~hit[shared]], len(hits)))


def _labels(result: Result, listed: Sequence[int]) -> dict[int, Question]:
    """The person's answers, and of the search's own as many yeses as noes, so that neither can be guessed."""
    finding = result.finding
    labels = {
        mark.moment: replace(mark.question, id=result.question.id, question=result.question.question)
        for mark in result.marks
        if mark.moment is not None
    }
    scores = np.full(len(finding.scores), np.nan)
    scores[listed] = finding.scores[listed]
    scores[list(labels)] = np.nan
    sides = {"Yes": scores >= finding.threshold, "No": scores < finding.threshold * 2 * _SURE_NO}
    sides["No"] &= ~sides["Yes"]
    count = min(_SHORTLIST_HITS, *(int(side.sum()) for side in sides.values()))
    for answer, side in sides.items():
        for moment in spread(np.flatnonzero(side), count):
            sure = float(scores[moment] if answer == "Yes" else 1 - scores[moment])
            labels[moment] = replace(
                result.question, answers=(answer,), source="model", teacher=TEACHER, confidence=sure
            )
    return labels


def _write_peaks(
    outputs: Claim, library: Library, peaks: dict[int, dict[Question, Event]], scenes: dict[int, Scene]
) -> None:
    """A scene for each peak, with the questions that peak there, which plays their whole events."""
    written, answers = [], []
    for moment in sorted(peaks, key=lambda moment: -max(event.score for event in peaks[moment].values())):
        scene, events = scenes[moment], {question.id: event for question, event in peaks[moment].items()}
        if played := scene.recording:
            stretches = [library.with_margin(event.places) for event in events.values()]
            start, end = min(played.start, *(one[0] for one in stretches)), max(one[1] for one in stretches)
            played = replace(played, start=start, end=end)
        written.append(replace(scene, questions=_distinct(peaks[moment]), recording=played))
        for name, event in events.items():
            answers.append(Prediction(scene.id, name, "Yes" if event.above_threshold else "No", event.score))
    write_scenes(outputs.path(layout.EVENT_SCENES), written)
    write_text(outputs.path(layout.EVENT_PREDICTIONS), format_rows(answers, header=True))
    write_text(outputs.path(details_path(layout.EVENT_PREDICTIONS)), format_details(answers))
