"""What a page says it is looking at. Every action carries this, since the server keeps no page's place."""

import zlib

from pydantic import BaseModel, FiniteFloat

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Question, Scene

from .replay.uploads import Upload
from .saving.questions import question_in_words
from .workspace import Workspace


def stamp(scene: Scene) -> str:
    """Tells a scene from one with the same id in the file that a restarted dashboard may have."""
    return f"{zlib.crc32(ascii(scene.frames).encode()):08x}"


class Subject(BaseModel):
    """A scene of the file, or an upload with its playhead `at`. With neither, the file's first scene."""

    scene: str | None = None
    stamp: str | None = None
    upload: str | None = None
    at: FiniteFloat | None = None

    def uploaded(self, workspace: Workspace) -> Upload | None:
        upload = workspace.uploads.get(self.upload)
        if self.upload and upload is None:
            raise DriveLeoError("The dashboard no longer has this upload; upload it again.")
        return upload

    def find(self, workspace: Workspace) -> Scene:
        """What a question is asked about, and an answer saved with."""
        if upload := self.uploaded(workspace):
            return upload.clip(upload.start_at if self.at is None else self.at)
        if (position := workspace.index.position(self.scene)) is None:
            lack = "no scenes" if self.scene is None else f"no scene {self.scene!r}; open another"
            raise DriveLeoError(f"{workspace.index.path.name} has {lack}.")
        scene = workspace.index[position]
        if self.stamp not in (None, stamp(scene)):
            raise DriveLeoError(
                f"The scene {scene.id!r} now has other frames than this page showed; look again."
            )
        return scene


def shown_question(scene: Scene, question_id: str, text: str) -> Question:
    """The question that a page names, provided that it still has the words that the page showed."""
    own = next((question for question in scene.questions if question.id == question_id), None)
    question = own or question_in_words((), text)
    if question.id != question_id or question.question != (text if own else text.strip()):
        raise DriveLeoError(f"The scene {scene.id!r} no longer has this question; look again.")
    return question
