"""What a scene has that other formats lack, carried beside them so that a round trip loses nothing."""

import os
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame, KeyObject, Question, Recording, Scene, frames_from_images
from drive_leo.storage.files import check_version

from .paths import Root

DETAILS_KEY = "drive_leo"
DETAILS_VERSION = 2
_MARKS = {"tags", "teacher", "confidence", "context"}


class TurnDetails(BaseModel):
    """`place` is the question's in its scene. `question` is given only where the export had to alter it."""

    id: str
    place: int
    question: str | None = None
    more_answers: list[str] = []
    category: str | None = None
    source: str | None = None
    tags: tuple[int, ...] = ()
    teacher: str | None = None
    confidence: float | None = Field(None, ge=0, le=1)
    context: bool = False

    @classmethod
    def of(cls, question: Question, place: int) -> "TurnDetails":
        """With the marks that neither a table nor a conversation has a place for."""
        marks = {name: getattr(question, name) for name in _MARKS}
        return cls(id=question.id, place=place, **marks)

    def marks(self) -> dict[str, Any]:
        return self.model_dump(include=_MARKS, exclude_defaults=True)


class Details(BaseModel):
    """`scene` is for conversations. `turns` has each turn of one, or those of a table that have marks."""

    model_config = ConfigDict(allow_inf_nan=False)

    version: int
    times: list[float] | None = None
    cameras: list[str] | None = None
    drive: str | None = None
    recording: Recording | None = None
    scene: str | None = None
    turns: list[TurnDetails] | None = None
    objects: tuple[KeyObject, ...] | None = None


def details_of(scene: Scene, folder: str) -> Details:
    """Empty, but for its version, for a plain LingoQA clip. The recording's path is from `folder`."""
    details = Details(version=DETAILS_VERSION, drive=scene.drive, objects=scene.objects or None)
    turns = (TurnDetails.of(question, place) for place, question in enumerate(scene.questions))
    details.turns = [turn for turn in turns if turn.marks()] or None
    if not scene.frames or scene.frames != frames_from_images(frame.path for frame in scene.frames):
        details.times = [frame.time for frame in scene.frames]
        details.cameras = [frame.camera for frame in scene.frames]
    if recording := scene.recording:
        details.recording = replace(recording, path=os.path.relpath(recording.path, folder))
    return details


def parse_details(stored: object) -> Details:
    try:
        details = (
            Details.model_validate_json(stored) if isinstance(stored, str) else Details.model_validate(stored)
        )
    except ValueError:
        raise DriveLeoError(
            f"its {DETAILS_KEY} entry is damaged; export it again, or remove the entry."
        ) from None
    check_version(details.version, DETAILS_VERSION, f"its {DETAILS_KEY} entry")
    return details


def with_details(scene: Scene, details: Details, root: Root, folder: str) -> Scene:
    frames = scene.frames
    if details.times is not None:
        if not len(frames) == len(details.times) == len(details.cameras or []):
            raise DriveLeoError(f"its {DETAILS_KEY} entry does not fit its images; remove the entry.")
        frames = tuple(map(Frame, (frame.path for frame in frames), details.times, details.cameras or []))
    recording = details.recording
    recording = recording and replace(recording, path=root.require([folder], recording.path))
    marks = {turn.id: turn.marks() for turn in details.turns or ()}
    questions = tuple(replace(question, **marks.get(question.id, {})) for question in scene.questions)
    return Scene(scene.id, frames, questions, details.drive, recording, details.objects or ())
