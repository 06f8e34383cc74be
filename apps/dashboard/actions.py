"""What a page can ask of the server. Each request says all that it is about, and may safely be sent twice."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder
from pydantic import BaseModel, Field

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Exchange, Query
from drive_leo.media import preview
from drive_leo.scenes import Question, Scene

from . import views
from .replay.assistant import News
from .review.labels import Edit, Source, question_in_words
from .review.table import ALL, SCENE_ORDER
from .subjects import Subject, shown_question, stamp
from .workspace import Workspace

Reply = dict[str, Any]


class Action(BaseModel):
    def run(self, workspace: Workspace) -> Reply:
        raise NotImplementedError


def _label(question: Question | None) -> Reply | None:
    return {"answer": question.answers[0], "source": question.source} if question else None


def _progress(workspace: Workspace) -> str:
    reviewed, review = workspace.labels.reviewed, workspace.review
    return views.render(
        "review/review", "progress", workspace, int(review.done(reviewed).sum()) if review else 0
    )


class Status(Action):
    """A page asks every few seconds, which keeps its upload. At a new `epoch` it draws its panels again."""

    upload: str | None = None

    def run(self, workspace: Workspace) -> Reply:
        workspace.uploads.get(self.upload)
        workspace.uploads.discard_unwanted()
        return {
            "epoch": f"{workspace.media.folder.name} {workspace.settled}",
            "state": views.render("replay/player", "state", workspace),
            "model_error": workspace.assistant.model.error,
            "progress": _progress(workspace),
        }


class ListScenes(Action):
    """With no `page`, the one that holds `scene`."""

    search: str = ""
    page: int | None = Field(None, ge=0)
    scene: str | None = None
    upload: str | None = None

    def run(self, workspace: Workspace) -> Reply:
        found, size = workspace.index.search(self.search), views.SCENES_A_PAGE
        position = workspace.index.position(self.scene or "")
        holding = found.index(position) // size if position is not None and position in found else 0
        page = holding if self.page is None else min(self.page, max(0, len(found) - 1) // size)
        listed = views.scene_list(workspace, found[page * size : (page + 1) * size], self.upload)
        return {"list": listed, "page": page, "size": size, "total": len(found)}


class Open(Action):
    subject: Subject

    def run(self, workspace: Workspace) -> Reply:
        upload = self.subject.uploaded(workspace)
        scene = upload.scene if upload else self.subject.find(workspace)
        return {
            "subject": {"upload": self.subject.upload}
            if upload
            else {"scene": scene.id, "stamp": stamp(scene)},
            "player": views.player(workspace.media, scene, upload),
            "tagged": views.tagged(workspace.media, scene, (one.tag for one in scene.objects)),
            "questions": views.questions(scene),
            "own": [{"id": q.id, "question": q.question, "parent": q.parent} for q in scene.questions],
        }


class See(Action):
    subject: Subject

    def run(self, workspace: Workspace) -> Reply:
        scene = self.subject.find(workspace)
        return {"sees": views.sees(workspace, scene, 0 if self.subject.upload else preview.start_time(scene))}


class TakeUpload(Action):
    """`files` are where Gradio put them."""

    name: str = Field(min_length=16)
    files: list[Path]

    def run(self, workspace: Workspace) -> Reply:
        if not all(file.resolve().is_relative_to(Path(get_upload_folder()).resolve()) for file in self.files):
            raise DriveLeoError("These files were not uploaded; upload them first.")
        arrival = workspace.uploads.take(self.name, self.files)
        ready = arrival.upload.settled.wait(0.5)
        if ready and arrival.upload.error:
            raise DriveLeoError(arrival.upload.error)
        return {"ready": ready, "share": arrival.share}


class DiscardUpload(Action):
    name: str

    def run(self, workspace: Workspace) -> Reply:
        workspace.uploads.discard(self.name)
        return {}


class ListRows(Action):
    """The rows around a scene's question, or else from the top."""

    show: str = ALL
    filter: str = ""
    order: str = SCENE_ORDER
    scene: str | None = None
    question: str | None = None
    before: int = Field(0, ge=0, le=200)
    after: int = Field(0, ge=0, le=200)

    def run(self, workspace: Workspace) -> Reply:
        if (review := workspace.review) is None:
            raise DriveLeoError("The dashboard now has no answers to review; reload the page.")
        read_at = time.time()
        workspace.labels.refresh()
        reviewed = workspace.labels.reviewed
        around = None if self.scene is None else review.number(self.scene, self.question)
        passing = review.select(self.show, self.filter, reviewed)
        window = review.window(passing, self.order, around, self.before, self.after)
        scenes, players, rows = {}, {}, []
        for row in window.rows:
            if row.scene_id not in scenes:
                try:
                    scenes[row.scene_id] = workspace.index[row.position]
                    players[row.scene_id] = views.player(workspace.media, scenes[row.scene_id])
                except DriveLeoError as error:
                    scenes[row.scene_id] = Scene(row.scene_id, ())
                    players[row.scene_id] = views.render("replay/player", "problem", str(error))
            scene, key = scenes[row.scene_id], (row.scene_id, row.question.id)
            rows.append(
                views.review_row(workspace, row, scene)
                | {
                    "key": key,
                    "subject": {"scene": scene.id, "stamp": stamp(scene)},
                    "question": row.question.question,
                    "answers": [given.answer if given else "" for given in row.answers],
                    "saved": _label(reviewed.get(key)),
                }
            )
        return {
            "rows": rows,
            "players": players,
            "before": window.before,
            "after": window.after,
            "time": read_at,
            "verdicts": views.render("review/review", "verdicts", workspace),
        }


class Change(BaseModel):
    """The texts that were on screen. With no `question_id` the words decide. No `answer` undoes a save."""

    subject: Subject
    question_id: str | None = None
    question: str
    answer: str | None
    source: Source = "user"

    def apply(self, workspace: Workspace, edit: Edit) -> Reply:
        try:
            if self.subject.scene is None and self.subject.upload is None:
                raise DriveLeoError("No scene is open; open one first.")
            scene = self.subject.find(workspace)
            if self.subject.upload:
                scene = replace(scene, frames=tuple(map(workspace.labels.keep, scene.frames)))
            if self.question_id is None:
                question = question_in_words(scene.questions, self.question)
            else:
                question = shown_question(scene, self.question_id, self.question)
            before = edit(scene, question, self.answer, self.source)
        except DriveLeoError as error:
            return {"error": str(error)}
        return {"key": (scene.id, question.id), "before": _label(before)}


class Save(Action):
    """Replies once the file holds the changes. One that is refused does not hold up the others."""

    changes: list[Change]

    def run(self, workspace: Workspace) -> Reply:
        with workspace.labels.editing() as edit:
            results = [change.apply(workspace, edit) for change in self.changes]
        return {"results": results, "time": time.time(), "progress": _progress(workspace)}


class Ask(BaseModel):
    """`question_id` names one of the scene's own questions."""

    subject: Subject
    question: str
    question_id: str | None = None
    history: tuple[Exchange, ...] = ()

    def news(self, workspace: Workspace) -> Generator[News, None, None]:
        scene = self.subject.find(workspace)
        if self.question_id is None:
            # Not a follow-up of the scene's: in the same words, it would be about something else.
            question = question_in_words((q for q in scene.questions if q.parent is None), self.question)
        else:
            question = shown_question(scene, self.question_id, self.question)
        references = question.answers if self.question_id else ()
        said, key = [self.question, *references], (scene.id, question.id)
        yield {
            "label": {"key": key, "question": question.question},
            "saved": {"label": _label(workspace.labels.reviewed.get(key)), "time": time.time()},
            "references": list(dict.fromkeys(references)),
            "tagged": views.tagged(workspace.media, scene, said),
        }
        answer, query = "", Query(self.question, self.history)
        with closing(workspace.assistant.reply(scene.frames, query, references)) as reply:
            for news in reply:
                answer = news.get("answer", answer)
                yield news
        yield {"stage": "done", "tagged": views.tagged(workspace.media, scene, [*said, answer])}


ACTIONS: dict[str, type[Action]] = {
    "status": Status,
    "scenes": ListScenes,
    "open": Open,
    "sees": See,
    "upload": TakeUpload,
    "discard": DiscardUpload,
    "rows": ListRows,
    "save": Save,
}
