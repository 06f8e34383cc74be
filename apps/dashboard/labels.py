"""Saving accepted, corrected and new answers to a scene file of their own."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from filelock import FileLock

from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath, replacing
from drive_leo.media.images import read_image
from drive_leo.scenes import Frame, Question, Scene, iter_scenes, write_scenes

Source = Literal["model", "user"]


class Labels:
    """Each save reads the file again under a lock, so that two dashboards can share one."""

    def __init__(self, path: StrPath, sources: Sequence[StrPath]) -> None:
        self.path = Path(path).absolute()
        for source in sources:
            if self.path.exists() and self.path.samefile(source):
                raise DriveLeoError(f"--save-to names {source}, which is never changed; give another file.")
        self._scenes = self._read()

    def _read(self) -> dict[str, Scene]:
        return {scene.id: scene for scene in iter_scenes(self.path)} if self.path.exists() else {}

    def __len__(self) -> int:
        return sum(len(scene.questions) for scene in self._scenes.values())

    def saved(self, scene_id: str, question_id: str) -> Question | None:
        scene = self._scenes.get(scene_id)
        return next((q for q in scene.questions if q.id == question_id), None) if scene else None

    def save(
        self,
        scene: Scene,
        question: str,
        answer: str,
        source: Source,
        *,
        question_id: str | None = None,
        uploaded: bool = False,
    ) -> Question:
        """Add an answer, or replace the one saved earlier. `question_id` names one of the scene's own."""
        question, answer = question.strip(), answer.strip()
        if not question or not answer:
            raise DriveLeoError(f"The {'answer' if question else 'question'} is empty; write one to save.")
        known = {q.id: q for q in scene.questions}
        label = known.get(question_id or "") or Question(_new_id(question), question)
        label = replace(label, question=question, answers=(answer,), source=source)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                if uploaded:
                    scene = replace(scene, frames=tuple(map(self._keep, scene.frames)), recording=None)
                scenes = self._read()
                kept = scenes.get(scene.id, replace(scene, questions=()))
                if _files(kept) != _files(scene):
                    raise DriveLeoError(
                        f"{self.path} holds another scene with the id {scene.id!r}; "
                        "start the dashboard with another --save-to."
                    )
                questions = {q.id: q for q in kept.questions}
                for ancestor in ancestors(scene, label):
                    questions.setdefault(ancestor.id, ancestor)
                questions[label.id] = label
                scenes[scene.id] = replace(kept, questions=tuple(questions.values()))
                write_scenes(self.path, scenes.values())
                self._scenes = scenes
        except OSError as error:
            raise DriveLeoError(
                f"{self.path} cannot be written ({error.strerror}); start the dashboard with --save-to FILE."
            ) from None
        return label

    def _keep(self, frame: Frame) -> Frame:
        """An upload is deleted with its visit, so its frames are copied: their pixels, never their bytes."""
        image = read_image(frame.path)
        name = hashlib.sha256(image.tobytes()).hexdigest()[:16]
        path = self.path.with_name(f"{self.path.stem}-frames") / f"{name}.png"
        if not path.exists():
            with replacing(path) as partial:
                image.save(partial, compress_level=1)
        return replace(frame, path=str(path))


def ancestors(scene: Scene, question: Question) -> list[Question]:
    """The questions that this one follows up, earliest first."""
    known = {q.id: q for q in scene.questions}
    chain: list[Question] = []
    while question.parent is not None:
        question = known[question.parent]
        chain.insert(0, question)
    return chain


def _files(scene: Scene) -> list[str]:
    return [os.path.realpath(frame.path) for frame in scene.frames]


def _new_id(question: str) -> str:
    return "added-" + hashlib.sha256(question.encode()).hexdigest()[:10]
