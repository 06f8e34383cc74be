"""The review's rows, as a page asks for them."""

from pydantic import Field

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.metrics.rules import CHOICE_RULE
from drive_leo.evaluation.metrics.verdicts import GEOMETRY_RULE, MEASURED_RULE
from drive_leo.evaluation.results import MODEL_LABELLED
from drive_leo.scenes import Scene

from ..action import Action, Reply
from ..player import views
from ..player.drawings import drawings
from ..saving.actions import shown
from ..saving.questions import ancestors
from ..subjects import stamp
from ..templates import render
from ..workspace import Workspace
from .rows import ReviewRow
from .table import ALL, Table

_TEMPLATE = "review/review"
_RULES = (CHOICE_RULE, MEASURED_RULE, GEOMETRY_RULE)


class ListRows(Action):
    """The rows around a scene's question, or else from the top. A filter that is not offered is the first."""

    show: str = ALL
    filter: str = ""
    order: str = ""
    scene: str | None = None
    question: str | None = None
    before: int = Field(0, ge=0, le=200)
    after: int = Field(0, ge=0, le=200)

    def run(self, workspace: Workspace) -> Reply:
        reading, table = workspace.reading.under_way, workspace.review.table
        read_at, reviewed, _ = workspace.labels.changes(None)
        show = self.show if self.show in table.filters else ALL
        order = self.order if self.order in table.orders else table.orders[0]
        around = None if self.scene is None else table.number(self.scene, self.question)
        window = table.window(
            table.select(show, self.filter, reviewed), order, around, self.before, self.after
        )
        scenes, players, rows = {}, {}, []
        for row in window.rows:
            if row.scene_id not in scenes:
                try:
                    scenes[row.scene_id] = workspace.index[row.position]
                    players[row.scene_id] = views.player(workspace.media, scenes[row.scene_id])
                except DriveLeoError as error:
                    scenes[row.scene_id] = Scene(row.scene_id, ())
                    players[row.scene_id] = render("page/parts", "problem", str(error))
            saved = shown(reviewed.get((row.scene_id, row.question.id)))
            rows.append(_row(workspace, table, row, scenes[row.scene_id]) | {"saved": saved})
        return {
            "rows": rows,
            "players": players,
            "before": window.before,
            "after": window.after,
            "time": read_at,
            "reading": reading,
            "empty": not (table.rows or reading),
            "shows": {"offered": table.filters, "chosen": show},
            "orders": {"offered": table.orders, "chosen": order},
            "notes": render(_TEMPLATE, "notes", workspace.review.notes, table, reading),
            "head": render(_TEMPLATE, "head", table),
            "keys": render(_TEMPLATE, "keys", table),
            "verdicts": render(_TEMPLATE, "verdicts", workspace, table, reading, _RULES, MODEL_LABELLED),
        }


def _row(workspace: Workspace, table: Table, row: ReviewRow, scene: Scene) -> Reply:
    """A row's cells in the table, the item under the player, and what a save of it must carry."""
    own = {question.id: question for question in scene.questions}
    question, judged = own.get(row.question.id, row.question), workspace.review.judge_label is not None
    answers = [given.answer if given else "" for given in row.answers]
    where = views.whereabouts(scene) if scene.recording else scene.id
    named = zip(table.names if len(answers) > 1 else ["Model"], answers, strict=True)
    return {
        "key": (row.scene_id, row.question.id),
        "subject": {"scene": scene.id, "stamp": stamp(scene)},
        "question": row.question.question,
        "answers": answers,
        "taken_in": shown(row.taken_in),
        "cells": render(_TEMPLATE, "cells", table, row, judged, where),
        "item": render(_TEMPLATE, "item", table, row, judged, question, ancestors(own, question)),
        "drawings": drawings(workspace.media, scene, question.question, row.question.answers, dict(named)),
    }
