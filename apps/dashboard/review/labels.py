"""Saving accepted, corrected and new answers to a scene file of their own."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import read_image
from drive_leo.predictions import Key
from drive_leo.scenes import Frame, Question, Scene, check_scene, format_scene, iter_scenes, scene_folder
from drive_leo.storage.files import StrPath, replacing

Source = Literal["model", "user"]

Edit = Callable[[Scene, Question, str | None, Source], Question | None]
"""Gives a question an answer, or with None takes its answer back. Returns what was saved before."""


class _Entry(NamedTuple):
    """A scene with its line, so that a save formats only the scenes that it changes."""

    scene: Scene
    line: str


class Labels:
    """Writes under a lock, after reading any change to the file, so that two dashboards can share one.

    `reviewed` holds the answers by their scene's and question's ids. It is replaced, never changed.
    """

    def __init__(self, path: StrPath, sources: Sequence[StrPath]) -> None:
        self.path = Path(path).absolute()
        for source in sources:
            if self.path.exists() and os.path.exists(source) and self.path.samefile(source):
                raise DriveLeoError(f"--save-to names {source}, which is never changed; give another file.")
        self.reviewed: Mapping[Key, Question] = {}
        self._entries: dict[str, _Entry] = {}
        self._version: tuple[int, int, int] | None = None
        self._lock = threading.RLock()
        self.refresh()

    def _version_on_disk(self) -> tuple[int, int, int] | None:
        found = self.path.stat() if self.path.exists() else None
        return (found.st_ino, found.st_size, found.st_mtime_ns) if found else None

    def _entry(self, scene: Scene) -> _Entry:
        return _Entry(scene, format_scene(scene, scene_folder(self.path)) + "\n")

    def _adopt(self, entries: dict[str, _Entry], version: tuple[int, int, int] | None) -> None:
        self._entries, self._version = entries, version
        scenes = (entry.scene for entry in entries.values())
        self.reviewed = {(s.id, q.id): q for s in scenes for q in s.questions if _is_reviewed(q)}

    def refresh(self) -> None:
        with self._lock:
            if (version := self._version_on_disk()) != self._version:
                scenes = iter_scenes(self.path) if version else ()
                self._adopt({scene.id: self._entry(scene) for scene in scenes}, version)

    @contextmanager
    def editing(self) -> Iterator[Edit]:
        """The edits are all in the file once the block ends, or none is."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, FileLock(self.path.with_name(f".{self.path.name}.lock")):
                self.refresh()
                entries = dict(self._entries)
                yield partial(self._edit, entries)
                if entries:
                    with replacing(os.path.realpath(self.path)) as file:
                        file.write_text("".join(entry.line for entry in entries.values()), encoding="utf-8")
                else:
                    self.path.unlink(missing_ok=True)
                self._adopt(entries, self._version_on_disk())
        except OSError as error:
            raise DriveLeoError(
                f"{self.path} cannot be written ({error.strerror}); start the dashboard with --save-to FILE."
            ) from None

    def _edit(
        self, entries: dict[str, _Entry], scene: Scene, question: Question, answer: str | None, source: Source
    ) -> Question | None:
        if answer is not None and not (answer.strip() and question.question):
            empty = "answer" if question.question else "question"
            raise DriveLeoError(f"The {empty} is empty; write one to save.")
        kept = entries[scene.id].scene if scene.id in entries else replace(scene, questions=())
        if _files(kept) != _files(scene):
            raise DriveLeoError(
                f"{self.path} holds another scene with the id {scene.id!r}; "
                "start the dashboard with another --save-to."
            )
        saved = {q.id: q for q in kept.questions}
        before = saved.pop(question.id, None)
        if answer is not None:
            saved[question.id] = replace(
                question,
                answers=(answer.strip(),),
                source=source,
                teacher=None,
                confidence=None,
                context=False,
            )
        kept = replace(kept, questions=_linked(scene, saved))
        check_scene(kept, str(self.path))
        if kept.questions:
            entries[scene.id] = self._entry(kept)
        else:
            entries.pop(scene.id, None)
        return before if before and _is_reviewed(before) else None

    def keep(self, frame: Frame) -> Frame:
        """An upload is deleted in time, so its frames are copied: their pixels, never their bytes."""
        image = read_image(frame.path)
        name = hashlib.sha256(image.tobytes()).hexdigest()[:16]
        path = self.path.with_name(f"{self.path.stem}-frames") / f"{name}.png"
        if not path.exists():
            with replacing(path) as partial:
                image.save(partial, compress_level=1)
        return replace(frame, path=str(path))


def _is_reviewed(question: Question) -> bool:
    """The file also holds the questions that reviewed ones follow up, which nobody has passed."""
    by_review = question.source in ("model", "user") and question.teacher is None
    return by_review and bool(question.answers) and not question.context


def _linked(scene: Scene, saved: Mapping[str, Question]) -> tuple[Question, ...]:
    """The saved questions, each after those that it follows up, as far as these have an answer to learn."""
    own = {question.id: question for question in scene.questions}
    # Whatever else the file holds stays, such as what was added in the chat or by hand.
    chosen = {
        name: q
        for name, q in saved.items()
        if name not in own or _is_reviewed(q) or q.answers != own[name].answers
    }
    linked: dict[str, Question] = {}
    known = {**saved, **own}
    for name in chosen:
        parent = None
        for step in (*ancestors(known, known[name]), known[name]):
            step = chosen.get(step.id) or replace(step, context=step.context or _is_reviewed(step))
            if any(map(str.strip, step.answers)):
                linked[step.id] = replace(step, parent=parent)
                parent = step.id
    return tuple(linked.values())


def ancestors(known: Mapping[str, Question], question: Question) -> list[Question]:
    """The questions that this one follows up, earliest first."""
    chain: list[Question] = []
    while question.parent is not None and question.parent in known:
        question = known[question.parent]
        chain.insert(0, question)
    return chain


def question_in_words(candidates: Iterable[Question], text: str) -> Question:
    """The question that has these words, whatever their case and punctuation, or else a new one."""
    text = text.strip()
    alike = [question for question in candidates if _words(question.question) == _words(text)]
    if len({question.parent for question in alike}) > 1:
        raise DriveLeoError(
            f"{len(alike)} of this scene’s questions have these words; click the right one and correct it."
        )
    return alike[0] if alike else Question("added-" + hashlib.sha256(text.encode()).hexdigest()[:10], text)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold()) or [text]


def _files(scene: Scene) -> list[str]:
    return [os.path.realpath(frame.path) for frame in scene.frames]
