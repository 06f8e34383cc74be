"""An event as a page shows it: its card in the grid, and its stretch in the player."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from drive_leo.media import preview
from drive_leo.predictions import Key
from drive_leo.progress import clock
from drive_leo.scenes import Question
from drive_leo.workflows.search.events import spread

from ..action import Reply
from ..player.media import MEDIUM, Media
from ..player.views import Clip, Still
from ..saving.actions import shown
from ..templates import render
from .footage import MOST_AROUND, Footage, Ranking, Stretch

_STILLS = 5


def _picture(footage: Footage, media: Media, moment: int) -> str:
    """Of one size for the grid and the player, so that a video is decoded once for both."""
    return media.image(("moment", moment), partial(footage.library.picture, moment, MEDIUM))


@dataclass
class Cards:
    footage: Footage
    media: Media
    query: str
    ranking: Ranking
    reviewed: Mapping[Key, Question]

    def event(self, peak: int, places: range) -> Reply:
        """A mark of it is saved on `peak`, whose picture it shows."""
        library, finding, question = self.footage.library, self.ranking.finding, self.ranking.question
        recording = library.recording_of(peak)
        first = max(recording.moments.start, min(peak, places.start) if places else peak)
        last = min(recording.moments.stop - 1, max(peak, places.stop - 1))
        stretch = Stretch(
            query=self.query, before=min(peak - first, MOST_AROUND), after=min(last - peak, MOST_AROUND)
        )
        start, end = map(float, library.times[[first, last]])
        key = library.scene_id(peak), question.id
        checks = [yes for moment, yes in finding.checks.items() if first <= moment <= last]
        card = {
            "picture": _picture(self.footage, self.media, peak),
            "recording": recording.name,
            "times": list(dict.fromkeys((start, end))),
            "score": float(finding.scores[peak]),
            "found": finding.scores[peak] >= finding.threshold,
            "yes": finding.checks.get(peak, max(checks, default=None)),
        }
        return {
            "key": key,
            "subject": {"scene": key[0], "stamp": self.footage.stamp(peak), "event": stretch.model_dump()},
            "question": question.question,
            "saved": shown(self.reviewed.get(key)),
            "recording": recording.name,
            "picture": card["picture"],
            "times": (start, end),
            "card": render("search/search", "card", card),
        }


def player(footage: Footage, media: Media, peak: int, stretch: Stretch) -> Reply:
    """With each moment that it plays, by its time in the player and its id."""
    library, places = footage.library, footage.places(peak, stretch)
    played, (start, end) = library.stretch(places), library.with_margin(places)
    if not preview.playable_recording(played):
        # Such as a video's second stream, which is shown by the frames that the model gets.
        frames = played.frames or tuple(s.frames[-1] for s in library.scenes(places, media.folder))
        played, start = replace(played, frames=frames), frames[0].time
    recording = library.recording_of(peak)
    times = {moment: round(float(library.times[moment]) - start, 3) for moment in places}
    clip = Clip(recording.name, f"from {clock(start)} to {clock(end)}", media.video(played))
    clip.poster, clip.moves = _picture(footage, media, peak), end > start
    clip.strip = [
        Still(
            _picture(footage, media, moment),
            "Best" if moment == peak else clock(times[moment]),
            times[moment],
        )
        for moment in sorted({peak, *spread(places, _STILLS)})
    ]
    return {"player": clip.html(), "moments": [(times[m], library.scene_id(m)) for m in places]}
