"""A search's folder as all pages share it: its rankings, the model's verdicts, and its moments' scenes."""

import threading
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine
from drive_leo.scenes import Question, Scene
from drive_leo.workflows.search.events import Event, Finding
from drive_leo.workflows.search.marks import Mark
from drive_leo.workflows.search.searched import Searched

from ..background import Loading

MOST_AROUND = 30
"""So many moments on each side of its best one are played of an event, which may last an hour."""


class Sought(BaseModel):
    """With `like`, a moment's id, footage is ranked by likeness to that. Marks still answer the `query`."""

    query: str
    like: str | None = None


class Stretch(BaseModel):
    """What makes a moment an event: its question, and how many moments are played around it."""

    query: str
    before: int = Field(0, ge=0, le=MOST_AROUND)
    after: int = Field(0, ge=0, le=MOST_AROUND)


class Ranking(NamedTuple):
    """`unchecked` holds the best moments of the events that the answering model may yet be asked about."""

    question: Question
    finding: Finding
    marks: Sequence[Mark]
    unmarked: list[Event]
    unchecked: list[int]


class Footage:
    def __init__(self, searched: Searched, after: threading.Event) -> None:
        self.searched, self.library = searched, searched.library
        self.recordings = {one.name: one for one in self.library.recordings}
        self.loading = Loading(self._load, after)
        # By question and moment. None is for a moment that is too early in its recording for the model.
        self._checks: dict[str, dict[int, float | None]] = defaultdict(dict)

    def _load(self) -> None:
        """A first question also reads the index into memory, which takes seconds for many hours."""
        if self.searched.indexed:
            self.searched.rank("a road", limit=1)

    def moment(self, scene_id: str) -> int:
        name, _, time = scene_id.rpartition("@")
        with suppress(KeyError, ValueError):
            moment = self.nearest(name, float(time.removesuffix("s")))
            if self.library.scene_id(moment) == scene_id:
                return moment
        raise DriveLeoError(f"{self.searched.folder} has no moment {scene_id!r}; search again.")

    def nearest(self, recording: str, time: float) -> int:
        own = self.recordings[recording].moments
        return own[int(abs(self.library.times[own.start : own.stop] - time).argmin())]

    def stamp(self, moment: int) -> str:
        """Tells its picture from that of a recording that has since taken the same name."""
        return f"{self.library.picture_keys[moment, 0]:x}"

    def places(self, moment: int, stretch: Stretch) -> range:
        own = self.library.recording_of(moment).moments
        return range(max(own.start, moment - stretch.before), min(own.stop, moment + stretch.after + 1))

    def scene(self, moment: int, stretch: Stretch, frames: Path) -> Scene:
        """It names the stretch that was played, all of which a No rules out."""
        scene = self.library.scene(moment, frames)
        start, end = self.library.with_margin(self.places(moment, stretch))
        played = scene.recording and replace(scene.recording, start=start, end=end)
        return replace(scene, questions=(self.searched.question(stretch.query),), recording=played)

    def rank(self, sought: Sought, saved: Sequence[Scene], count: int) -> Ranking:
        """With over `count` events that are not marked in the `saved` scenes, if there are so many."""
        question, asked = self.searched.question(sought.query), self.searched.asked(sought.query)
        marks = self.searched.marks(saved, sought.query)
        # Two models' probabilities are not on one scale, and none can be asked about a picture's likeness.
        checkable = not (asked.checker or asked.like or sought.like)
        tried = dict(self._checks[question.id]) if checkable else {}
        checks = {moment: yes for moment, yes in tried.items() if yes is not None}
        query, listed = self.moment(sought.like) if sought.like else sought.query, count + len(marks) + 1
        finding = self.searched.rank(query, marks, checks, listed, listed)
        marked = {mark.moment for mark in marks}
        unmarked = [event for event in finding.events if event.peak_place not in marked]
        waiting = [event for event in unmarked[:count] if checkable and event.peak_place not in tried]
        # Each event gets a verdict before any gets a second, for a best moment that the first has moved.
        waiting.sort(key=lambda event: any(moment in event.places for moment in tried))
        return Ranking(question, finding, marks, unmarked, [event.peak_place for event in waiting])

    def check(self, engine: Engine, query: str, moments: Sequence[int]) -> Generator[None, None, None]:
        """Yields after each verdict. Closing it stops the work."""
        checks = self._checks[self.searched.question(query).id]
        with closing(self.searched.check(engine, query, moments)) as verdicts:
            for moment, yes in verdicts:
                checks[moment] = yes
                yield
        for moment in moments:
            checks.setdefault(moment, None)
