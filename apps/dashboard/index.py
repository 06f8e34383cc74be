"""A searchable index of a scene file, which parses a scene in full only when it is opened."""

import codecs
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from drive_leo.errors import DriveLeoError
from drive_leo.progress import progress_bar
from drive_leo.scenes import Question, Scene, iter_scenes, parse_scene, scene_folder
from drive_leo.storage.files import StrPath
from drive_leo.tables import clean_text

from .saving.questions import is_label

_BLOCK_BYTES = 2**18


def search_texts(texts: Sequence[str], query: str) -> Sequence[int]:
    """The positions of the case-folded texts that hold every word of the query."""
    found: Sequence[int] = range(len(texts))
    for word in query.casefold().split():
        found = [position for position in found if word in texts[position]]
    return found


def _question(entry: dict[str, Any]) -> Question:
    confidence = entry.get("confidence")
    return Question(
        str(entry["id"]),
        str(entry["question"]),
        tuple(map(str, entry.get("answers", ()))),
        source=entry.get("source"),
        teacher=entry.get("teacher"),
        confidence=None if confidence is None else float(confidence),
        context=bool(entry.get("context")),
        reasoning=entry.get("reasoning"),
        reviewer=entry.get("reviewer"),
    )


class SceneIndex:
    """It can be used while `scan` fills it. The file stays open, so preparing it again disturbs nothing.

    `labelled` says whether any answer is a teacher's or a reviewer's, and `teachers` names the former.
    """

    def __init__(self, path: StrPath, *, may_be_empty: bool = False) -> None:
        # The usual reader words the message for a missing file, or one of another kind.
        if next(iter_scenes(path), None) is None and not may_be_empty:
            raise DriveLeoError(f"{path} holds no scenes; make it again with `drive-leo prepare`.")
        self.path = Path(path)
        self._folder = scene_folder(path)
        self._file = self.path.open("rb")
        self._reading = threading.Lock()
        self._scanned = threading.Event()
        self._lines: list[tuple[int, int]] = []
        self._texts: list[str] = []
        self._positions: dict[str, int] = {}
        self.teachers: set[str] = set()
        self.labelled = False

    def scan(self) -> None:
        offset = number = 0
        try:
            with progress_bar("Indexing scenes", None, "scene") as bar:
                while lines := self._lines_at(offset, _BLOCK_BYTES):
                    for line in lines:
                        number += 1
                        if line.strip():
                            self._add(line, number, offset)
                        offset += len(line)
                    bar.update(len(lines))
        finally:
            self._scanned.set()

    def _add(self, line: bytes, number: int, offset: int) -> None:
        try:
            record = from_json(line.removeprefix(codecs.BOM_UTF8))
            scene_id = str(record["id"])
            words = [scene_id, record.get("drive") or ""]
            if recording := record.get("recording"):
                words.append(os.path.basename(recording["path"]))
            for entry in record.get("questions", ()):
                words += (entry["question"], *entry.get("answers", ()))
                if "id" not in entry or "source" in entry or "teacher" in entry:
                    self._note_label(_question(entry))
        except (ValueError, LookupError, TypeError, AttributeError):
            parse_scene(line, self._folder, self._where(number))  # raises, and names the fault
            raise
        if (earlier := self._positions.get(clean_text(scene_id))) is not None:
            raise DriveLeoError(
                f"{self._where(number)}: the id {scene_id!r} is also on line {self._lines[earlier][0]}; "
                "rename one."
            )
        # In this order, so that other threads find no scene before it can be opened.
        self._lines.append((number, offset))
        self._texts.append("\n".join(map(str, words)).casefold())
        self._positions[clean_text(scene_id)] = len(self) - 1

    def _note_label(self, question: Question) -> None:
        self.labelled |= is_label(question)
        if question.teacher and question.answers:
            self.teachers.add(question.teacher)

    def _where(self, number: int) -> str:
        return f"{self.path}, line {number}"

    def __len__(self) -> int:
        return len(self._lines)

    def _lines_at(self, offset: int, size: int = 1) -> list[bytes]:
        """Whole lines, until there are `size` bytes."""
        with self._reading:
            self._file.seek(offset)
            return self._file.readlines(size)

    def _line(self, position: int) -> bytes:
        return self._lines_at(self._lines[position][1])[0]

    def __getitem__(self, position: int) -> Scene:
        return parse_scene(self._line(position), self._folder, self._where(self._lines[position][0]))

    def questions(self, position: int) -> tuple[str, int, list[Question]]:
        """A scene's id, its count of frames and its questions, without the checks that make parsing slow."""
        record = from_json(self._line(position).removeprefix(codecs.BOM_UTF8))
        questions = list(map(_question, record.get("questions", ())))
        return str(record["id"]), len(record.get("frames") or ()), questions

    def position(self, scene_id: str | None) -> int | None:
        """With no id, the first scene's. It waits for the scan to come to the scene, or to its end."""
        while True:
            ended = self._scanned.is_set()
            found = (
                (0 if len(self) else None) if scene_id is None else self._positions.get(clean_text(scene_id))
            )
            if found is not None or ended:
                return found
            self._scanned.wait(0.05)

    def search(self, query: str) -> Sequence[int]:
        """Looks in ids, drives, recordings' names, questions and answers."""
        return search_texts(self._texts, query)

    def close(self) -> None:
        self._file.close()
