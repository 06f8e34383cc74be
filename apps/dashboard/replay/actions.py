"""What the Replay tab asks for: the list of scenes, one of them, what the model sees, and uploads."""

from collections import defaultdict

from pydantic import Field

from drive_leo.errors import DriveLeoError
from drive_leo.media import preview
from drive_leo.progress import clock, counted
from drive_leo.scenes import Scene

from ..action import Action, Reply
from ..player import views
from ..player.drawings import drawings
from ..player.media import MEDIUM, SMALL
from ..subjects import Subject, stamp
from ..templates import render
from ..workspace import Workspace
from .uploads import SentFile

_TEMPLATE = "replay/replay"
_SCENES_A_PAGE = 30
_MOST_UNGROUPED = 12


class ListScenes(Action):
    """With no `page`, the one that holds `scene`."""

    search: str = ""
    page: int | None = Field(None, ge=0)
    scene: str | None = None
    upload: str | None = None

    def run(self, workspace: Workspace) -> Reply:
        position, size = workspace.index.position(self.scene), _SCENES_A_PAGE
        found = workspace.index.search(self.search)
        holding = found.index(position) // size if position is not None and position in found else 0
        page = holding if self.page is None else min(self.page, max(0, len(found) - 1) // size)
        entries = [_file_entry(workspace, each) for each in found[page * size : (page + 1) * size]]
        if self.upload and (upload := workspace.uploads.get(self.upload)):
            entries.insert(0, _entry(workspace, upload.scene, "Your upload", {"upload": self.upload}))
        listed = render(_TEMPLATE, "scene_list", entries, bool(self.search.strip()))
        return {"list": listed, "page": page, "size": size, "total": len(found)}


def _entry(workspace: Workspace, scene: Scene, summary: str, subject: dict[str, str]) -> Reply:
    link = workspace.media.picture(preview.cover_frame(scene.frames), SMALL) if scene.frames else None
    return {"title": scene.id, "summary": summary, "link": link, "subject": subject}


def _file_entry(workspace: Workspace, position: int) -> Reply:
    try:
        scene = workspace.index[position]
    except DriveLeoError:
        name = workspace.index.questions(position)[0]
        return _entry(workspace, Scene(name, ()), "Cannot be read", {"scene": name})
    summary = counted(len(scene.questions), "question") if scene.questions else views.whereabouts(scene)
    return _entry(workspace, scene, summary, {"scene": scene.id, "stamp": stamp(scene)})


class Open(Action):
    subject: Subject

    def run(self, workspace: Workspace) -> Reply:
        upload = self.subject.uploaded(workspace)
        scene = upload.scene if upload else self.subject.find(workspace)
        subject = {"upload": self.subject.upload} if upload else {"scene": scene.id, "stamp": stamp(scene)}
        return {
            "subject": subject,
            "player": views.player(workspace.media, scene, upload),
            "drawings": drawings(workspace.media, scene, " ".join(one.tag for one in scene.objects)),
            "questions": questions(scene),
            "own": [{"id": q.id, "question": q.question, "parent": q.parent} for q in scene.questions],
        }


def questions(scene: Scene) -> str:
    """A long list is grouped by category."""
    groups = defaultdict(list)
    for question in scene.questions:
        groups[question.category if len(scene.questions) > _MOST_UNGROUPED else None].append(question)
    return render(_TEMPLATE, "questions", groups, len(scene.questions))


class See(Action):
    subject: Subject

    def run(self, workspace: Workspace) -> Reply:
        scene, loading = self.subject.find(workspace), workspace.assistant.model
        if loading.value is None:
            message = "There is no model." if loading.error else "Shown once the model has loaded."
            return {"sees": render(_TEMPLATE, "unseen", message, False)}
        try:
            view = loading.value.view(scene)
        except DriveLeoError as error:
            return {"sees": render(_TEMPLATE, "unseen", str(error), True)}
        frames = [chosen.frame for chosen in view.frames]
        several_times, several_cameras = len(preview.moments(frames)) > 1, views.cameras(frames) > 1
        start = 0 if self.subject.upload else preview.start_time(scene)
        captions = [
            " ".join(
                [preview.camera_name(f)] * several_cameras
                + [clock(f.time - start)] * (several_times or not several_cameras)
            )
            for f in frames
        ]
        links = [workspace.media.picture(frame, MEDIUM) for frame in frames]
        return {"sees": render(_TEMPLATE, "sees", view, links, captions)}


class TakeUpload(Action):
    """Announces the files, whose bytes then come in parts. Asking again says how far they have come."""

    name: str = Field(min_length=16)
    files: list[SentFile]

    def run(self, workspace: Workspace) -> Reply:
        arrival = workspace.uploads.take(self.name, self.files)
        if (loading := arrival.upload) is None:
            return {"ready": False, "received": arrival.received}
        ready = loading.settled.wait(0.5)
        if ready and loading.error:
            raise DriveLeoError(loading.error)
        return {"ready": ready, "received": arrival.received, "share": arrival.share}


class DiscardUpload(Action):
    name: str

    def run(self, workspace: Workspace) -> Reply:
        workspace.uploads.discard(self.name)
        return {}
