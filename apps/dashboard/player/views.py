"""A scene in the player: its title, its video and its strip of stills."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from drive_leo.media import preview
from drive_leo.progress import clock, counted
from drive_leo.scenes import Frame, Scene

from ..replay.uploads import Upload
from ..templates import render
from .media import LARGE, MEDIUM, SMALL, Media
from .state import Gauges, gauges

MOST_STILLS = 8


class Still(NamedTuple):
    """A click goes to the time `seek` or, with none, opens the link `full`."""

    link: str
    caption: str
    seek: float | None = None
    full: str = ""


@dataclass
class Clip:
    title: str
    summary: str = ""
    video: str = ""
    poster: str = ""
    strip: list[Still] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    upload: Upload | None = None
    gauges: Gauges | None = None
    moves: bool = True

    def html(self) -> str:
        return render("player/player", "player", self)


def cameras(frames: Sequence[Frame]) -> int:
    return len({frame.camera for frame in frames})


def spread(count: int) -> list[int]:
    """The places of the strip's stills among so many."""
    shown = min(count, MOST_STILLS)
    return [round(number * (count - 1) / max(1, shown - 1)) for number in range(shown)]


def whereabouts(scene: Scene) -> str:
    if recording := scene.recording:
        time = max((frame.time for frame in scene.frames), default=recording.end)
        at = time if recording.start <= time <= recording.end else recording.end
        return f"{os.path.basename(recording.path)} at {clock(at)}"
    return scene.drive if scene.drive and scene.drive not in scene.id else ""


def _stretch(scene: Scene) -> str:
    """The player, the strip and the model's frames all count from the start that this names."""
    if recording := scene.recording:
        start = preview.start_time(scene)
        return f"{os.path.basename(recording.path)} from {clock(start)} to {clock(recording.end)}"
    return whereabouts(scene)


def player(media: Media, scene: Scene, upload: Upload | None = None) -> str:
    if not scene.frames:
        return Clip(scene.id, notes=["This scene has no frames; its questions are asked without any."]).html()
    moments, start, count = preview.moments(scene.frames), preview.start_time(scene), cameras(scene.frames)
    facts = [counted(count, "camera") if count > 1 else counted(len(moments), "frame"), _stretch(scene)]
    if upload:
        facts = ["Your upload", clock(upload.last) if upload.is_video else facts[0]]
    clip = Clip(scene.id, " · ".join(filter(None, facts)), upload=upload, gauges=gauges(scene, start))
    clip.video = media.written(upload.preview) if upload else media.video(scene)
    clip.poster = media.picture(preview.cover_frame(moments[0]), MEDIUM)
    recording = preview.playable_recording(scene)
    clip.moves = len(moments) > 1 or bool(recording and recording.end > recording.start)
    if len(moments) == 1:
        clip.strip = [
            Still(media.picture(frame, SMALL), preview.camera_name(frame), full=media.picture(frame, LARGE))
            for frame in preview.around_the_car(moments[0])
        ]
    else:
        covers = [preview.cover_frame(moments[place]) for place in spread(len(moments))]
        clip.strip = [
            Still(media.picture(frame, SMALL), clock(frame.time - start), round(frame.time - start, 3))
            for frame in covers
        ]
    clip.notes = list(upload.notes) if upload else []
    if scene.recording and not os.path.isfile(scene.recording.path):
        clip.notes = [f"The recording {scene.recording.path} is gone, so only the scene’s frames are played."]
    return clip.html()
