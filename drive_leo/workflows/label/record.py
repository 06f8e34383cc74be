"""What `label` remembers of its last run, so that it can tell what has changed in each answer since."""

import os
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from drive_leo.errors import DriveLeoError
from drive_leo.predictions import key_of, read_record
from drive_leo.scenes import Question, Scene, fingerprint, read_scenes, shown_digest
from drive_leo.storage.digests import content_digest, digest_of
from drive_leo.storage.files import check_version, read_json
from drive_leo.workflows.predict.resuming import finished_rows

RECORD_VERSION = 1
GIVEN, OUT = "scenes", "out"


class Standing(IntEnum):
    """People and data sets write answers, and reviewers accept a model's."""

    UNANSWERED = 0
    LABELLED = 1
    ACCEPTED = 2
    WRITTEN = 3


def standing(question: Question) -> Standing:
    if not question.answers:
        return Standing.UNANSWERED
    if question.source != "model":
        return Standing.WRITTEN
    return Standing.LABELLED if question.teacher else Standing.ACCEPTED


class Said(NamedTuple):
    """Digests of what one file held for one question."""

    answers: str
    reasoning: str


class Label(NamedTuple):
    """`asked` is a digest of what the teacher was shown. `model` is in `Record.models`, if it is known."""

    asked: str
    model: str | None


class Record(BaseModel):
    """Its mappings go by a scene's id, and then by a question's."""

    version: int = RECORD_VERSION
    source: str | None = None
    """The scene file that was labelled, from the output's folder."""
    models: dict[str, dict[str, Any]] = {}
    scenes: set[str] = set()
    """Those that the source held."""
    added: dict[str, list[str]] = {}
    """Questions that did not come from the source, so that their absence there removes nothing."""
    pictures: dict[str, str | None] = {}
    labels: dict[str, dict[str, Label]] = {}
    said: dict[str, dict[str, dict[str, Said]]] = {}
    """First by file: GIVEN, OUT, or a review's path from the output's folder."""


def record_path(out: Path) -> Path:
    return out.with_suffix(".label.json")


def teacher_folder(out: Path) -> Path:
    return out.with_suffix(".teacher")


def path_from(out: Path, path: Path) -> str:
    return os.path.relpath(path.resolve(), out.resolve().parent)


def short_digest(value: object) -> str:
    return digest_of(value)[:12]


def said(question: Question) -> Said:
    reasoning = short_digest(question.reasoning) if question.reasoning else ""
    return Said(short_digest(question.answers), reasoning)


def all_said(scenes: Iterable[Scene]) -> dict[str, dict[str, Said]]:
    return {scene.id: {question.id: said(question) for question in scene.questions} for scene in scenes}


def pictures(scene: Scene) -> str | None:
    """A digest of the frames' content, unless some are gone."""
    try:
        return short_digest([content_digest(frame.path) for frame in scene.frames])
    except OSError:
        return None


def history(question: Question, others: Mapping[str, Question]) -> tuple[tuple[str, str], ...]:
    """The turns that it follows up, earliest first."""
    turns: list[tuple[str, str]] = []
    while question.parent is not None:
        question = others[question.parent]
        turns.insert(0, (question.question, "".join(question.answers[:1])))
    return tuple(turns)


def asked_digest(shown: str, question: Question, others: Mapping[str, Question]) -> str:
    return short_digest([shown, history(question, others), question.question])


def _labels_of(scene: Scene, models: Mapping[str, str | None]) -> dict[str, Label]:
    """For the questions whose ids `models` has."""
    shown = shown_digest(scene) if models else ""
    questions = {question.id: question for question in scene.questions}
    return {
        name: Label(asked_digest(shown, questions[name], questions), model) for name, model in models.items()
    }


def load_record(out: Path, earlier: Sequence[Scene]) -> Record | None:
    """The record of the scenes in `out`, or None if nothing says that `label` wrote them."""
    path = record_path(out)
    if not path.exists():
        return _reconstructed(out, earlier)
    stored = read_json(path)
    try:
        check_version(stored["version"], RECORD_VERSION, path)
        return Record.model_validate(stored)
    except (KeyError, TypeError, ValidationError):
        raise DriveLeoError(f"{path} is not label's record; move it away, or give another --out.") from None


def _reconstructed(out: Path, earlier: Sequence[Scene]) -> Record | None:
    """An output without a record, as far as the teacher's predictions beside it can vouch for it."""
    runs = [path for path in sorted(teacher_folder(out).glob("*.csv")) if read_record(path)]
    if not runs and not any(q.source == "model" for scene in earlier for q in scene.questions):
        return None
    record = Record(scenes={scene.id for scene in earlier}, said={OUT: {}})
    heard: dict[tuple[str, str], dict[str, tuple[str, bool]]] = {}
    for path in runs:
        description = (read_record(path) or {})["model"]
        record.models[model := short_digest(description)] = description
        asked = path.with_suffix(".jsonl")
        same_frames = asked.exists() and fingerprint(read_scenes(asked)) == path.stem
        for row in finished_rows(path):
            heard.setdefault(row.key, {})[row.answer.strip()] = model, same_frames
    for scene in earlier:
        # Only a question that was given by its wording has such an id.
        record.added[scene.id] = [q.id for q in scene.questions if q.id.startswith("q-")]
        before = record.said[OUT][scene.id] = {}
        models: dict[str, str | None] = {}
        for question in scene.questions:
            if standing(question) > Standing.LABELLED:
                continue
            before[question.id] = said(question)
            rows = heard.get(key_of(scene.id, question.id))
            if not question.answers:
                continue
            if rows is None:
                models[question.id] = None
            elif question.answers[0] not in rows or len(question.answers) > 1:
                before[question.id] = said(Question("", "", (next(iter(rows)),)))
            elif rows[question.answers[0]][1]:
                models[question.id] = rows[question.answers[0]][0]
        record.labels[scene.id] = _labels_of(scene, models)
    return record
