"""What the Search tab asks for: a ranking, one event to play, and the answering model's verdicts."""

from collections.abc import Generator
from contextlib import closing
from typing import Literal

from pydantic import Field

from drive_leo.errors import DriveLeoError
from drive_leo.workflows.search.marks import verdicts
from drive_leo.workflows.search.phrases import doubt_about
from drive_leo.workflows.search.run import CHECKED

from ..action import Action, Reply, Stream
from ..subjects import Subject
from ..templates import render
from ..workspace import Workspace
from . import views
from .footage import Sought
from .timelines import span, timelines

_TEMPLATE = "search/search"
_MOST_EVENTS = 480
_MOST_OFFERED = 30
_AROUND_A_PICK = 1


class ListQueries(Action):
    """The folder's own questions, then those that people have marked."""

    def run(self, workspace: Workspace) -> Reply:
        searched = workspace.searching.searched
        saved = (scene.questions[0].question for scene in verdicts(workspace.labels.scenes))
        offered: dict[str, str] = {}
        for query in dict.fromkeys((*searched.questions, *(saved if searched.indexed else ()))):
            offered.setdefault(searched.question(query).id, query)
        return {"queries": list(offered.values())[:_MOST_OFFERED]}


class Rank(Action):
    sought: Sought
    show: Literal["Best", "Not marked", "Marked"] = "Best"
    count: int = Field(24, ge=1, le=_MOST_EVENTS)

    def run(self, workspace: Workspace) -> Reply:
        footage = workspace.searching
        if footage.loading.under_way:
            return {"loading": True}
        read_at, reviewed, _ = workspace.labels.changes(None)
        ranking = footage.rank(self.sought, workspace.labels.scenes, self.count)
        if self.show == "Marked":
            listed = [(mark.moment, mark.places) for mark in ranking.marks[::-1] if mark.moment is not None]
        else:
            events = ranking.finding.events if self.show == "Best" else ranking.unmarked
            listed = [(event.peak_place, event.places) for event in events]
        cards = views.Cards(footage, workspace.media, self.sought.query, ranking, reviewed)
        doubt = doubt_about(self.sought.query, by_index=footage.searched.indexed)
        return {
            "events": [cards.event(*one) for one in listed[: self.count]],
            "more": self.count < min(len(listed), _MOST_EVENTS),
            "time": read_at,
            "unchecked": bool(ranking.unchecked),
            "summary": render(_TEMPLATE, "summary", ranking.finding, self.sought.like, doubt),
            "timelines": render(_TEMPLATE, "timelines", *timelines(footage.library, ranking.finding)),
        }


class Pick(Action):
    """The moment at a place on a recording's timeline, as an event."""

    sought: Sought
    recording: str
    share: float = Field(ge=0, le=1)

    def run(self, workspace: Workspace) -> Reply:
        footage = workspace.searching
        if (recording := footage.recordings.get(self.recording)) is None:
            raise DriveLeoError(f"The search no longer has the recording {self.recording!r}; search again.")
        moment = footage.nearest(recording.name, self.share * span(recording) - recording.every / 2)
        read_at, reviewed, _ = workspace.labels.changes(None)
        ranking = footage.rank(self.sought, workspace.labels.scenes, 1)
        cards = views.Cards(footage, workspace.media, self.sought.query, ranking, reviewed)
        places = range(moment - _AROUND_A_PICK, moment + _AROUND_A_PICK + 1)
        return {"event": cards.event(moment, places), "time": read_at}


class Watch(Action):
    subject: Subject

    def run(self, workspace: Workspace) -> Reply:
        return views.player(workspace.searching, workspace.media, *self.subject.in_footage(workspace))


class Check(Stream):
    """Asks about the best events in turn. Marks and verdicts change which those are as it goes."""

    sought: Sought
    count: int = Field(24, ge=1, le=_MOST_EVENTS)

    def news(self, workspace: Workspace) -> Generator[Reply, None, None]:
        footage, left = workspace.searching, CHECKED
        with workspace.assistant.engine() as model:
            # A scene that a model here has been given cannot be stopped, and the chat waits behind it.
            at_once = model.concurrency if model.remote else 1
            while (
                left and (ranking := footage.rank(self.sought, workspace.labels.scenes, self.count)).unchecked
            ):
                left -= len(moments := ranking.unchecked[: min(left, at_once)])
                with closing(footage.check(model, self.sought.query, moments)) as checks:
                    for _ in checks:
                        yield {"stage": "checking"}
        yield {"stage": "done"}
