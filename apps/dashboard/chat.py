"""A conversation about a scene: its turns, and which earlier turns each question is shown."""

import threading
from dataclasses import dataclass, field
from typing import Literal

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.judge import Verdict
from drive_leo.inference.interface import Query
from drive_leo.scenes import MAX_TEXT_LENGTH, Question, Scene

from .labels import ancestors

Stage = Literal["waiting", "encoding", "answering", "done", "stopped", "failed"]


@dataclass(eq=False)
class Turn:
    """One question, which the assistant's thread fills in while pages read it. Times are in seconds."""

    scene: Scene
    question: str
    own: Question | None = None
    earlier: tuple["Turn", ...] = ()
    stage: Stage = "waiting"
    answer: str = ""
    error: str = ""
    verdict: Verdict | None = None
    encode_time: float | None = None
    first_token_time: float | None = None
    total_time: float | None = None
    cut_short: bool = False
    saved: str | None = None
    finished: threading.Event = field(default_factory=threading.Event)
    _ending: threading.Lock = field(default_factory=threading.Lock)

    def query(self) -> Query:
        """Built when the turn's time comes, since the earlier answers may not have been there before."""
        history = tuple((turn.question, turn.answer) for turn in self.earlier if turn.answer)
        return Query(self.question, history)

    def update(self, stage: Stage, answer: str | None = None) -> bool:
        """Returns False, and changes nothing, once the turn has ended."""
        with self._ending:
            if self.finished.is_set():
                return False
            self.stage = stage
            if answer is not None:
                self.answer = answer
            if stage in ("done", "stopped", "failed"):
                self.finished.set()
            return True


@dataclass
class Chat:
    turns: list[Turn] = field(default_factory=list)

    def add_typed(self, scene: Scene, question: str) -> Turn:
        """A typed question sees every earlier turn that was about the same frames."""
        question = question.strip()
        if not question:
            raise DriveLeoError("The question is empty; type one first.")
        if len(question) > MAX_TEXT_LENGTH:
            raise DriveLeoError(
                f"The question has {len(question):,} characters and the limit is {MAX_TEXT_LENGTH:,}; "
                "shorten it."
            )
        earlier = tuple(turn for turn in self.turns if turn.scene.frames == scene.frames)
        self.turns.append(Turn(scene, question, earlier=earlier))
        return self.turns[-1]

    def add_own(self, scene: Scene, question: Question) -> list[Turn]:
        """A scene's own question sees only those that it follows up, which are asked first if need be."""
        usable = {t.own.id: t for t in self.turns if t.own and t.stage not in ("stopped", "failed")}
        usable.pop(question.id, None)
        path: list[Turn] = []
        for step in (*ancestors(scene, question), question):
            path.append(usable.get(step.id) or Turn(scene, step.question, step, tuple(path)))
        added = [turn for turn in path if turn not in self.turns]
        self.turns += added
        return added

    @property
    def busy(self) -> bool:
        return not all(turn.finished.is_set() for turn in self.turns)

    def stop(self) -> None:
        # Latest first, or the assistant would start on one that is about to be stopped.
        for turn in reversed(self.turns):
            turn.update("stopped")
