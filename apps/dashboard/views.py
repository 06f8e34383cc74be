"""The HTML of each panel. Jinja escapes every text, so a question is shown as it was typed."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.rules import CHOICE_RULE
from drive_leo.media import preview
from drive_leo.progress import counted
from drive_leo.scenes import Frame, Scene

from .media import Media
from .review import Review, Row
from .uploads import LIMITS, Upload
from .visit import UPLOAD, ReviewVisit, Visit
from .workspace import Workspace

SCENES_A_PAGE = 30
ROWS_A_PAGE = 50
_MOST_STILLS = 8
_SMALL, _MEDIUM, _LARGE = 240, 640, 2048


def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def clock(seconds: float) -> str:
    minutes, tenths = divmod(round(abs(seconds) * 10), 600)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{'−' * (seconds < 0)}{hours}:{tenths / 10:04.1f}".removesuffix(".0")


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
    "seconds": lambda seconds: f"{seconds:.{2 if seconds < 1 else 1}f} s",
    "saved_as": lambda source: "Accepted" if source == "model" else "Corrected",
}
_TEMPLATES.globals["choice_rule"] = CHOICE_RULE


def _render(template: str, macro: str, *arguments: Any) -> str:
    return str(getattr(_TEMPLATES.get_template(f"{template}.jinja").module, macro)(*arguments))


@dataclass(frozen=True)
class _Page:
    number: int
    size: int
    total: int

    @property
    def last(self) -> int:
        return max(0, self.total - 1) // self.size

    @property
    def places(self) -> range:
        return range(self.total)[self.number * self.size :][: self.size]

    @property
    def label(self) -> str:
        return f"{self.places[0] + 1:,}–{self.places[-1] + 1:,} of {self.total:,}" if self.places else ""


@dataclass
class _Clip:
    title: str
    summary: str = ""
    video: str = ""
    poster: str = ""
    strip: list[dict[str, Any]] = field(default_factory=list)
    note: str = ""
    follows: bool = False
    start_at: float = 0.0


def header(workspace: Workspace) -> str:
    return _render("player", "header", workspace)


def _cameras(frames: Sequence[Frame]) -> int:
    return len({frame.camera for frame in frames})


def _whereabouts(scene: Scene) -> str:
    if recording := scene.recording:
        return f"{os.path.basename(recording.path)} at {clock(recording.end)}"
    return scene.drive if scene.drive and scene.drive not in scene.id else ""


def _clip(media: Media, scene: Scene, upload: Upload | None = None) -> _Clip:
    if not scene.frames:
        return _Clip(scene.id, note="This scene has no frames; its questions are asked without any.")
    moments, cameras = preview.moments(scene.frames), _cameras(scene.frames)
    facts = [
        counted(cameras, "camera") if cameras > 1 else counted(len(moments), "frame"),
        _whereabouts(scene),
    ]
    if upload:
        facts = ["Your upload", clock(upload.last) if upload.is_video else facts[0]]
    clip = _Clip(scene.id, " · ".join(filter(None, facts)), follows=bool(upload))
    clip.video = media.written(upload.preview) if upload else media.video(scene)
    clip.start_at = upload.start_at if upload else 0.0
    clip.poster = media.picture(preview.cover_frame(moments[0]), _MEDIUM)
    stills: list[tuple[Frame, str, float | None]]
    if len(moments) == 1:
        stills = [(frame, preview.camera_name(frame), None) for frame in preview.around_the_car(moments[0])]
    else:
        count, start = min(len(moments), _MOST_STILLS), preview.start_time(scene)
        covers = [
            preview.cover_frame(moments[round(n * (len(moments) - 1) / (count - 1))]) for n in range(count)
        ]
        stills = [(frame, clock(frame.time), round(frame.time - start, 3)) for frame in covers]
    for frame, caption, seek in stills:
        links = {"link": media.picture(frame, _SMALL), "full": media.picture(frame, _LARGE)}
        clip.strip.append(links | {"caption": caption, "seek": seek})
    if scene.recording and not os.path.isfile(scene.recording.path):
        clip.note = f"The recording {scene.recording.path} is gone, so only the scene’s frames are played."
    return clip


def player(workspace: Workspace, position: int | None, upload: Upload | None = None) -> str:
    if position is None:
        return _render("player", "nothing_open")
    try:
        scene = upload.scene if upload else workspace.index[position]
    except DriveLeoError as error:
        return _render("player", "problem", str(error))
    return _render("player", "player", _clip(workspace.media, scene, upload))


def _entry(workspace: Workspace, visit: Visit, position: int) -> dict[str, Any]:
    entry: dict[str, Any] = {"position": position, "open": position == visit.position, "link": None}
    try:
        scene = visit.upload.scene if position == UPLOAD and visit.upload else workspace.index[position]
    except DriveLeoError:
        return entry | {"title": workspace.index.questions(position)[0], "summary": "Cannot be read"}
    if scene.frames:
        entry["link"] = workspace.media.picture(preview.cover_frame(scene.frames), _SMALL)
    summary = counted(len(scene.questions), "question") if scene.questions else _whereabouts(scene)
    return entry | {"title": scene.id, "summary": "Your upload" if position == UPLOAD else summary}


def scene_list(workspace: Workspace, visit: Visit) -> str:
    found = workspace.index.search(visit.search)
    page = _Page(visit.page, SCENES_A_PAGE, len(found))
    positions = [UPLOAD] * bool(visit.upload) + [found[place] for place in page.places]
    return _render("replay", "scene_list", [_entry(workspace, visit, at) for at in positions], page)


def upload_note(share: float | None = None, error: str = "") -> str:
    return _render("replay", "upload_note", LIMITS, share, error)


def sees(workspace: Workspace, visit: Visit) -> str:
    loading = workspace.assistant.model
    if loading.value is None:
        message = "There is no model." if loading.error else "Shown once the model has loaded."
        return _render("replay", "sees", None, [], [], message, False)
    try:
        view = loading.value.view(visit.subject(workspace).frames)
    except DriveLeoError as error:
        return _render("replay", "sees", None, [], [], str(error), True)
    frames = [chosen.frame for chosen in view.frames]
    several_times, several_cameras = len(preview.moments(frames)) > 1, _cameras(frames) > 1
    captions = [
        " ".join(
            [preview.camera_name(f)] * several_cameras
            + [clock(f.time)] * (several_times or not several_cameras)
        )
        for f in frames
    ]
    links = [workspace.media.picture(frame, _MEDIUM) for frame in frames]
    return _render("replay", "sees", view, links, captions, "", False)


def questions(workspace: Workspace, visit: Visit) -> str:
    own = [] if visit.open_upload else workspace.index.questions(visit.position)[1]
    return _render("replay", "questions", own)


def chat(workspace: Workspace, visit: Visit) -> str:
    conversation = visit.chat
    # Read first: a turn that ends while it is drawn must be drawn again.
    busy = conversation.busy
    return _render("replay", "chat", conversation.turns, busy, workspace.assistant, bool(visit.open_upload))


def _described(workspace: Workspace, row: Row) -> dict[str, Any]:
    try:
        scene = workspace.index[row.position]
        where = _whereabouts(scene) if scene.recording else scene.id
    except DriveLeoError:
        where = row.scene_id
    return {"row": row, "where": where, "saved": workspace.labels.saved(row.scene_id, row.question.id)}


def review_table(workspace: Workspace, review: Review, visit: ReviewVisit) -> str:
    listed = visit.listed
    page = _Page(visit.place // ROWS_A_PAGE, ROWS_A_PAGE, len(listed))
    lines = [_described(workspace, review.rows[listed[place]]) | {"place": place} for place in page.places]
    return _render("review", "table", workspace, lines, visit.place, page)


def review_item(workspace: Workspace, review: Review, visit: ReviewVisit) -> str:
    row = visit.row(review)
    return _render("review", "item", workspace, _described(workspace, row), visit) if row else ""


def no_predictions(workspace: Workspace) -> str:
    return _render("review", "no_predictions", workspace)
