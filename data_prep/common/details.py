"""What a scene has that other formats lack, carried beside them so that a round trip loses nothing.

Any key of a scene or a question is carried under its own name, so a new one needs no change here.
"""

import json
import os
from collections.abc import Container
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import (
    SCENE_FORMAT_VERSION,
    Frame,
    Question,
    Scene,
    frames_from_images,
    from_record,
    record_of,
)
from drive_leo.storage.files import check_version

from .paths import Root

DETAILS_KEY = "drive_leo"
_ENTRY = f"its {DETAILS_KEY} entry"
_IN_EVERY_FORMAT = ("id", "question", "answers", "parent", "frames", "questions")


def _other_keys(part: Scene | Question, held: Container[str]) -> dict[str, Any]:
    keys = {k: value for k, value in record_of(part).items() if k not in _IN_EVERY_FORMAT and k not in held}
    plain: dict[str, Any] = json.loads(json.dumps(keys, default=record_of)) if keys else {}
    return plain


class TurnDetails(BaseModel):
    """`place` is the question's in its scene. Its text and answer are here only where they were altered.

    `written` is then a digest of the turn, by which one that has since been edited is told.
    """

    model_config = ConfigDict(extra="allow")

    id: str
    place: int
    question: str | None = None
    answer: str | None = None
    more_answers: list[str] = []
    written: str | None = None

    @classmethod
    def of(cls, question: Question, place: int, held: Container[str]) -> "TurnDetails":
        """`held` are the keys that the format has a place for."""
        return cls(id=question.id, place=place, **_other_keys(question, held))

    def restore(self, read: Question) -> Question:
        answers = (*(read.answers if self.answer is None else [self.answer]), *self.more_answers)
        own = {"id": self.id, "question": self.question or read.question, "answers": answers}
        return from_record(Question, record_of(read) | own | (self.model_extra or {}), _ENTRY)


class Details(BaseModel):
    """`scene` is for conversations. `turns` has each turn of one, or those of a table that have more."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    version: int
    times: list[float] | None = None
    cameras: list[str] | None = None
    scene: str | None = None
    turns: list[TurnDetails] | None = None


def details_of(scene: Scene, folder: str) -> Details:
    """Empty, but for its version, for a plain LingoQA clip. The recording's path is from `folder`."""
    if recording := scene.recording:
        scene = replace(scene, recording=replace(recording, path=os.path.relpath(recording.path, folder)))
    details = Details(version=SCENE_FORMAT_VERSION, **_other_keys(scene, ()))
    if not scene.frames or scene.frames != frames_from_images(frame.path for frame in scene.frames):
        details.times = [frame.time for frame in scene.frames]
        details.cameras = [frame.camera for frame in scene.frames]
    return details


def parse_details(stored: object) -> Details:
    try:
        details = (
            Details.model_validate_json(stored) if isinstance(stored, str) else Details.model_validate(stored)
        )
    except ValueError:
        raise DriveLeoError(f"{_ENTRY} is damaged; export it again, or remove the entry.") from None
    check_version(details.version, SCENE_FORMAT_VERSION, _ENTRY)
    return details


def with_details(scene: Scene, details: Details, root: Root, folder: str) -> Scene:
    frames = scene.frames
    if details.times is not None:
        if not len(frames) == len(details.times) == len(details.cameras or []):
            raise DriveLeoError(f"{_ENTRY} does not fit its images; remove the entry.")
        frames = tuple(map(Frame, (frame.path for frame in frames), details.times, details.cameras or []))
    turns = {turn.id: turn for turn in details.turns or ()}
    questions = tuple(turns[q.id].restore(q) if q.id in turns else q for q in scene.questions)
    own = {"id": scene.id, "frames": frames, "questions": questions}
    scene = from_record(Scene, (details.model_extra or {}) | own, _ENTRY)
    recording = scene.recording and replace(
        scene.recording, path=root.require([folder], scene.recording.path)
    )
    return replace(scene, recording=recording)
