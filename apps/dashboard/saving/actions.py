"""Saving answers, as a page asks for it."""

import time

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Question

from ..action import Action, Reply
from ..subjects import Subject, shown_question
from ..templates import render
from ..workspace import Workspace
from .labels import Decision, Edit, OthersAnswer
from .questions import question_in_words


def shown(question: Question | None) -> Reply | None:
    """A saved answer as the page holds it."""
    if question is None:
        return None
    return {"answer": question.answers[0], "source": question.source, "reviewer": question.reviewer}


def progress(workspace: Workspace) -> str:
    table, reviewed = workspace.review.table, workspace.labels.reviewed
    done = int((table.done(reviewed) & table.answered).sum())
    return render("review/review", "progress", workspace.labels, done, int(table.answered.sum()))


class Change(Decision):
    """It carries the texts that were on screen. With no `question_id` the words decide."""

    subject: Subject
    question_id: str | None = None
    question: str

    def apply(self, workspace: Workspace, edit: Edit, user: str | None) -> Reply:
        try:
            scene = self.subject.kept(workspace)
            if self.question_id is None:
                question = question_in_words(scene.questions, self.question)
            else:
                question = shown_question(scene, self.question_id, self.question)
            key = scene.id, question.id
            return {"key": key, "label": shown(edit(scene, question, self, user))}
        except OthersAnswer as other:
            return {"key": key, "label": shown(other.question), "conflict": True}
        except DriveLeoError as error:
            return {"error": str(error)}


class Save(Action):
    """Replies once the file holds the changes. One that is refused does not hold up the others."""

    changes: list[Change]

    def run(self, workspace: Workspace) -> Reply:
        with workspace.labels.editing() as edit:
            results = [change.apply(workspace, edit, self._user) for change in self.changes]
            saved_at = time.time()
        return {"results": results, "time": saved_at, "progress": progress(workspace)}
