"""What a page says it is looking at. Every action carries this, since the server keeps no page's place."""

import zlib
from dataclasses import replace

from pydantic import BaseModel, FiniteFloat

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Question, Scene

from .replay.uploads import Upload
from .saving.questions import question_in_words
from .search.footage import Stretch
from .workspace import Workspace


def stamp(scene: Scene) -> str:
    """Tells a scene from one with the same id in the file that a restarted dashboard may have."""
    return f"{zlib.crc32(ascii(scene.frames).encode()):08x}"


class Subject(BaseModel):
    """A scene of the file, a moment of the footage with its `event`, or an upload with its playhead `at`.

    With none of those, the file's first scene.
    """

    scene: str | None = None
    stamp: str | None = None
    event: Stretch | None = None
    upload: str | None = None
    at: FiniteFloat | None = None

    def uploaded(self, workspace: Workspace) -> Upload | None:
        upload = workspace.uploads.get(self.upload)
        if self.upload and upload is None:
            raise DriveLeoError("The dashboard no longer has this upload; upload it again.")
        return upload

    def in_footage(self, workspace: Workspace) -> tuple[int, Stretch]:
        if self.scene is None or self.event is None:
            raise DriveLeoError("No event is open; open one first.")
        self._check(workspace.searching.stamp(moment := workspace.searching.moment(self.scene)))
        return moment, self.event

    def find(self, workspace: Workspace) -> Scene:
        """What a question is asked about."""
        if self.event:
            return workspace.searching.scene(*self.in_footage(workspace), workspace.media.folder)
        if upload := self.uploaded(workspace):
            return upload.clip(upload.start_at if self.at is None else self.at)
        if (position := workspace.index.position(self.scene)) is None:
            lack = "no scenes" if self.scene is None else f"no scene {self.scene!r}; open another"
            raise DriveLeoError(f"{workspace.index.path.name} has {lack}.")
        scene = workspace.index[position]
        self._check(stamp(scene))
        return scene

    def kept(self, workspace: Workspace) -> Scene:
        """What an answer is saved with, whose frames outlast the dashboard."""
        if self.event:
            return workspace.searching.scene(*self.in_footage(workspace), workspace.labels.frames_folder)
        if self.scene is None and self.upload is None:
            raise DriveLeoError("No scene is open; open one first.")
        scene = self.find(workspace)
        return (
            replace(scene, frames=tuple(map(workspace.labels.keep, scene.frames))) if self.upload else scene
        )

    def _check(self, now: str) -> None:
        if self.stamp not in (None, now):
            raise DriveLeoError(
                f"The scene {self.scene!r} now has other frames than this page showed; look again."
            )


def shown_question(scene: Scene, question_id: str, text: str) -> Question:
    """The question that a page names, provided that it still has the words that the page showed."""
    own = next((question for question in scene.questions if question.id == question_id), None)
    question = own or question_in_words((), text)
    if question.id != question_id or question.question != (text if own else text.strip()):
        raise DriveLeoError(f"The scene {scene.id!r} no longer has this question; look again.")
    return question
