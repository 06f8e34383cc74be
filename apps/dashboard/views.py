"""The HTML of each panel. Jinja escapes every text, so a question is shown as it was typed."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.metrics.rules import CHOICE_RULE
from drive_leo.evaluation.results import MODEL_LABELLED
from drive_leo.media import preview
from drive_leo.progress import counted
from drive_leo.scenes import Frame, Scene

from .replay.media import Media
from .replay.objects import tagged_cameras
from .replay.uploads import Upload
from .review.labels import ancestors
from .review.table import ReviewRow
from .subjects import stamp
from .workspace import Workspace

SCENES_A_PAGE = 30
_MOST_STILLS = 8
_MOST_UNGROUPED = 12
_SMALL, _MEDIUM, _LARGE = 240, 640, 2048


def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def clock(seconds: float) -> str:
    """To the millisecond, as frames are named, so that a time on the page can be given to `--at`."""
    minutes, thousandths = divmod(round(abs(seconds) * 1000), 60_000)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{'−' * (seconds < 0)}{hours}:{thousandths / 1000:06.3f}".rstrip("0").removesuffix(".")


_TEMPLATES = Environment(
    loader=FunctionLoader(asset),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "clock": clock,
    "counted": counted,
    # In the middle, since the ids of one drive differ only at their ends.
    "shortened": lambda name: f"{name[:9]}…{name[-7:]}" if len(name) > 24 else name,
    "quoted": lambda path: shlex.quote(str(path)),
    "thousands": "{:,}".format,
}
_TEMPLATES.globals |= {"choice_rule": CHOICE_RULE, "model_labelled": MODEL_LABELLED}


def render(template: str, macro: str, *arguments: Any) -> str:
    return str(getattr(_TEMPLATES.get_template(f"{template}.jinja").module, macro)(*arguments))


@dataclass
class _Clip:
    title: str
    summary: str = ""
    video: str = ""
    poster: str = ""
    strip: list[dict[str, Any]] = field(default_factory=list)
    note: str = ""
    upload: Upload | None = None


def _cameras(frames: Sequence[Frame]) -> int:
    return len({frame.camera for frame in frames})


def _whereabouts(scene: Scene) -> str:
    if recording := scene.recording:
        return f"{os.path.basename(recording.path)} at {clock(recording.end)}"
    return scene.drive if scene.drive and scene.drive not in scene.id else ""


def _stretch(scene: Scene) -> str:
    """The player, the strip and the model's frames all count from the start that this names."""
    if recording := scene.recording:
        start = preview.start_time(scene)
        return f"{os.path.basename(recording.path)} from {clock(start)} to {clock(recording.end)}"
    return _whereabouts(scene)


def _clip(media: Media, scene: Scene, upload: Upload | None = None) -> _Clip:
    if not scene.frames:
        return _Clip(scene.id, note="This scene has no frames; its questions are asked without any.")
    moments, cameras = preview.moments(scene.frames), _cameras(scene.frames)
    facts = [
        counted(cameras, "camera") if cameras > 1 else counted(len(moments), "frame"),
        _stretch(scene),
    ]
    if upload:
        facts = ["Your upload", clock(upload.last) if upload.is_video else facts[0]]
    clip = _Clip(scene.id, " · ".join(filter(None, facts)), upload=upload)
    clip.video = media.written(upload.preview) if upload else media.video(scene)
    clip.poster = media.picture(preview.cover_frame(moments[0]), _MEDIUM)
    stills: list[tuple[Frame, str, float | None]]
    if len(moments) == 1:
        stills = [(frame, preview.camera_name(frame), None) for frame in preview.around_the_car(moments[0])]
    else:
        count, start = min(len(moments), _MOST_STILLS), preview.start_time(scene)
        covers = [
            preview.cover_frame(moments[round(n * (len(moments) - 1) / (count - 1))]) for n in range(count)
        ]
        stills = [(frame, clock(frame.time - start), round(frame.time - start, 3)) for frame in covers]
    for frame, caption, seek in stills:
        links = {"link": media.picture(frame, _SMALL), "full": media.picture(frame, _LARGE)}
        clip.strip.append(links | {"caption": caption, "seek": seek})
    if scene.recording and not os.path.isfile(scene.recording.path):
        clip.note = f"The recording {scene.recording.path} is gone, so only the scene’s frames are played."
    return clip


def player(media: Media, scene: Scene, upload: Upload | None = None) -> str:
    return render("replay/player", "player", _clip(media, scene, upload))


def tagged(media: Media, scene: Scene, texts: Iterable[str]) -> str:
    """The cameras on which the texts' object tags lie, with the objects marked."""
    cameras = [(camera, media.picture(camera.frame, 2 * _MEDIUM)) for camera in tagged_cameras(scene, texts)]
    return render("replay/player", "tagged", cameras).strip()


def _entry(media: Media, scene: Scene, summary: str, subject: dict[str, str]) -> dict[str, Any]:
    link = media.picture(preview.cover_frame(scene.frames), _SMALL) if scene.frames else None
    return {"title": scene.id, "summary": summary, "link": link, "subject": subject}


def _file_entry(workspace: Workspace, position: int) -> dict[str, Any]:
    try:
        scene = workspace.index[position]
    except DriveLeoError:
        name = workspace.index.questions(position)[0]
        return _entry(workspace.media, Scene(name, ()), "Cannot be read", {"scene": name})
    summary = counted(len(scene.questions), "question") if scene.questions else _whereabouts(scene)
    return _entry(workspace.media, scene, summary, {"scene": scene.id, "stamp": stamp(scene)})


def scene_list(workspace: Workspace, positions: Iterable[int], upload_name: str | None) -> str:
    entries = [_file_entry(workspace, position) for position in positions]
    if upload_name and (upload := workspace.uploads.get(upload_name)):
        entries.insert(0, _entry(workspace.media, upload.scene, "Your upload", {"upload": upload_name}))
    return render("replay/replay", "scene_list", entries)


def sees(workspace: Workspace, scene: Scene, start: float) -> str:
    """`start` is the time, on the frames' clock, that the player shows as zero."""
    loading = workspace.assistant.model
    if loading.value is None:
        message = "There is no model." if loading.error else "Shown once the model has loaded."
        return render("replay/replay", "sees", None, [], [], message, False)
    try:
        view = loading.value.view(scene.frames)
    except DriveLeoError as error:
        return render("replay/replay", "sees", None, [], [], str(error), True)
    frames = [chosen.frame for chosen in view.frames]
    several_times, several_cameras = len(preview.moments(frames)) > 1, _cameras(frames) > 1
    captions = [
        " ".join(
            [preview.camera_name(f)] * several_cameras
            + [clock(f.time - start)] * (several_times or not several_cameras)
        )
        for f in frames
    ]
    links = [workspace.media.picture(frame, _MEDIUM) for frame in frames]
    return render("replay/replay", "sees", view, links, captions, "", False)


def questions(scene: Scene) -> str:
    """A long list is grouped by category."""
    groups = defaultdict(list)
    for question in scene.questions:
        groups[question.category if len(scene.questions) > _MOST_UNGROUPED else None].append(question)
    return render("replay/replay", "questions", groups, len(scene.questions))


def review_row(workspace: Workspace, row: ReviewRow, scene: Scene) -> dict[str, str]:
    """A row's cells in the table, the item under the player, and its objects."""
    own = {question.id: question for question in scene.questions}
    earlier = ancestors(own, own.get(row.question.id, row.question))
    said = (row.question.question, *row.question.answers, *(given.answer for given in row.answers if given))
    where = _whereabouts(scene) if scene.recording else scene.id
    return {
        "cells": render("review/review", "cells", workspace.review, row, where),
        "item": render("review/review", "item", workspace.review, row, earlier),
        "tagged": tagged(workspace.media, scene, said),
    }
