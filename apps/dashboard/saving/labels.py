"""Saving accepted, corrected and new answers to a scene file of their own."""

import hashlib
import io
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import read_image
from drive_leo.predictions import Key
from drive_leo.scenes import (
    Frame,
    Question,
    Scene,
    check_scene,
    format_scene,
    iter_scenes,
    scene_folder,
    shown_digest,
)
from drive_leo.storage.files import StrPath, write_bytes, write_text

from .questions import holds_only_review, is_reviewed, linked

SUFFIX = ".reviewed.jsonl"


class Decision(BaseModel):
    """A person's `answer`, in place of the saved one that they had `seen`. None takes an answer back.

    `token` tells it from every other decision, and `undoes` is the token of the one that it takes back.
    """

    answer: str | None
    source: Literal["model", "user"] = "user"
    seen: str | None = None
    token: str
    undoes: str | None = None


class OthersAnswer(Exception):
    """The file holds a `question` that the person has not seen, and that their decision would replace."""

    def __init__(self, question: Question | None) -> None:
        self.question = question


Edit = Callable[[Scene, Question, Decision, str | None], Question | None]
"""Takes a reviewer's decision on a question. Returns what is then saved for it."""


class _Entry(NamedTuple):
    """A scene with its line, so that a save formats only the scenes that it changes."""

    scene: Scene
    line: str


class _Step(NamedTuple):
    """A decision that this dashboard saved, with what the file held for its question before and after."""

    token: str
    before: Question | None
    after: Question | None


def _said(question: Question | None) -> tuple[str | None, str | None]:
    """The reviewed answer, and whose it is."""
    return (question.answers[0], question.reviewer) if question and is_reviewed(question) else (None, None)


def _replaced(*questions: Question | None) -> tuple[str, ...]:
    """Every answer that the questions have or have had, by which `label` knows that a review is the later."""
    return tuple(dict.fromkeys(text for q in questions if q for text in (*(q.replaces or ()), *q.answers)))


def _answered(own: Question, held: Question | None, decision: Decision, user: str | None) -> Question | None:
    if decision.answer is None:
        return None
    if not (decision.answer.strip() and own.question):
        raise DriveLeoError(f"The {'answer' if own.question else 'question'} is empty; write one to save.")
    answers = (decision.answer.strip(),)
    return replace(
        own,
        answers=answers,
        reasoning=own.reasoning if answers == own.answers[:1] else None,
        source=decision.source,
        teacher=None,
        confidence=None,
        context=False,
        learn=True,
        reviewer=user,
        replaces=_replaced(own, held),
    )


def _decided(
    own: Question, held: Question | None, steps: tuple[_Step, ...], decision: Decision, user: str | None
) -> tuple[Question | None, tuple[_Step, ...]]:
    """What the file is to hold for a question, and the steps that can then be undone."""
    if steps and _said(steps[-1].after) != _said(held):
        steps = ()  # Another dashboard, or an editor, has changed it since.
    if any(step.token == decision.token for step in steps):
        return held, steps
    if steps and steps[-1].token == decision.undoes:
        before = steps[-1].before
        if before and is_reviewed(before):
            before = replace(before, replaces=_replaced(held))
        return before, steps[:-1]
    current, reviewer = _said(held)
    wanted, seen = (text and text.strip() for text in (decision.answer, decision.seen))
    if decision.undoes:
        # After a restart, only the text and the name tell whose save it is.
        if not steps and (current, reviewer) == (seen, user):
            return _answered(own, held, decision, user), steps
        if current == wanted:
            return held, steps
        raise OthersAnswer(held if current else None)
    if current not in (None, seen, wanted):
        raise OthersAnswer(held)
    after = _answered(own, held, decision, user)
    return after, (*steps, _Step(decision.token, held, after))


def _same_frames(one: Scene, other: Scene) -> bool:
    bare = (Scene("", scene.frames) for scene in (one, other))
    return one.frames == other.frames or len(set(map(shown_digest, bare))) == 1


class Labels:
    """Writes under a lock, after reading any change to the file, so that two dashboards can share one.

    `reviewed` holds the answers by their scene's and question's ids, and `scenes` all that is in the file.
    Both are replaced, never changed.
    """

    def __init__(self, path: StrPath, sources: Sequence[StrPath]) -> None:
        self.path = Path(path).absolute()
        for source in sources:
            if self.path.exists() and os.path.exists(source) and self.path.samefile(source):
                raise DriveLeoError(f"--save-to names {source}, which is never changed; give another file.")
        self.reviewed: Mapping[Key, Question] = {}
        self.scenes: Sequence[Scene] = ()
        self._entries: dict[str, _Entry] = {}
        self._steps: dict[Key, tuple[_Step, ...]] = {}
        self._changed_at: dict[Key, float] = {}
        self._version: tuple[int, int, int] | None = None
        self._lock = threading.RLock()
        self.refresh()

    def _version_on_disk(self) -> tuple[int, int, int] | None:
        found = self.path.stat() if self.path.exists() else None
        return (found.st_ino, found.st_size, found.st_mtime_ns) if found else None

    def _entry(self, scene: Scene) -> _Entry:
        return _Entry(scene, format_scene(scene, scene_folder(self.path)) + "\n")

    def _adopt(self, entries: dict[str, _Entry], version: tuple[int, int, int] | None) -> None:
        self._entries, self._version, earlier = entries, version, self.reviewed
        self.scenes = [entry.scene for entry in entries.values()]
        self.reviewed = now = {(s.id, q.id): q for s in self.scenes for q in s.questions if is_reviewed(q)}
        changed = [key for key, q in now.items() if earlier.get(key) is not q and earlier.get(key) != q]
        self._changed_at |= dict.fromkeys((*changed, *earlier.keys() - now.keys()), time.time())

    def _is_review(self, scenes: Sequence[Scene]) -> bool:
        """Under the usual name, it may also hold what someone has added by hand."""
        some = any(is_reviewed(question) for scene in scenes for question in scene.questions)
        return all(map(holds_only_review, scenes)) or (some and self.path.name.endswith(SUFFIX))

    def refresh(self) -> None:
        with self._lock:
            if (version := self._version_on_disk()) != self._version:
                scenes = list(iter_scenes(self.path)) if version else []
                if not self._is_review(scenes):
                    raise DriveLeoError(
                        f"{self.path} holds scenes that no review saved, and is never changed; "
                        "start the dashboard with another --save-to."
                    )
                self._adopt({scene.id: self._entry(scene) for scene in scenes}, version)

    def changes(self, since: float | None) -> tuple[float, Mapping[Key, Question], list[Key]]:
        """The time, the answers at that time, and which of them were saved or taken back after `since`."""
        with self._lock:
            changed = [] if since is None else [key for key, at in self._changed_at.items() if at >= since]
            return time.time(), self.reviewed, changed

    def _refusal(self, reason: str | None) -> str:
        return f"{self.path} cannot be written ({reason}); start the dashboard with --save-to FILE."

    def unwritable(self) -> str:
        """Why a save would be refused, so that people hear of it before they start."""
        folder = next(filter(os.path.exists, Path(os.path.realpath(self.path)).parents))
        return "" if os.access(folder, os.W_OK) else self._refusal("its folder is read-only")

    @contextmanager
    def editing(self) -> Iterator[Edit]:
        """The edits are all in the file once the block ends, or none is."""
        real = Path(os.path.realpath(self.path))
        try:
            real.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(real.with_name(f".{real.name}.lock")), self._lock:
                self.refresh()
                entries, steps = dict(self._entries), dict(self._steps)
                yield partial(self._edit, entries, steps)
                if not entries:
                    real.unlink(missing_ok=True)
                elif entries != self._entries:
                    write_text(real, "".join(entry.line for entry in entries.values()))
                self._steps = steps
                self._adopt(entries, self._version_on_disk())
        except OSError as error:
            raise DriveLeoError(self._refusal(error.strerror)) from None

    def _edit(
        self,
        entries: dict[str, _Entry],
        steps: dict[Key, tuple[_Step, ...]],
        scene: Scene,
        question: Question,
        decision: Decision,
        user: str | None,
    ) -> Question | None:
        kept = entries[scene.id].scene if scene.id in entries else replace(scene, questions=())
        if not _same_frames(kept, scene):
            raise DriveLeoError(
                f"{self.path} holds another scene with the id {scene.id!r}; "
                "start the dashboard with another --save-to."
            )
        saved, key = {q.id: q for q in kept.questions}, (scene.id, question.id)
        after, undoable = _decided(question, saved.pop(question.id, None), steps.get(key, ()), decision, user)
        kept = replace(kept, questions=linked(scene, saved | ({question.id: after} if after else {})))
        check_scene(kept, str(self.path))
        steps[key] = undoable
        if kept.questions:
            entries[scene.id] = self._entry(kept)
        else:
            entries.pop(scene.id, None)
        return after if after and is_reviewed(after) else None

    @property
    def frames_folder(self) -> Path:
        return self.path.with_name(f"{self.path.stem}-frames")

    def keep(self, frame: Frame) -> Frame:
        """An upload is deleted in time, so its frames are copied: their pixels, never their bytes."""
        image = read_image(frame.path)
        path = self.frames_folder / f"{hashlib.sha256(image.tobytes()).hexdigest()[:16]}.png"
        if not path.exists():
            image.save(encoded := io.BytesIO(), "PNG", compress_level=1)
            write_bytes(path, encoded.getvalue())
        return replace(frame, path=str(path))
