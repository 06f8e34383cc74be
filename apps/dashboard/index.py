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


def search_texts(texts: Sequence[str], query: str) -> Sequence[int]:
    """The positions of the case-folded texts that hold every word of the query."""
    found: Sequence[int] = range(len(texts))
    for word in query.casefold().split():
        found = [position for position in found if word in texts[position]]
    return found


def _questions(record: dict[str, Any]) -> list[Question]:
    return [
        Question(
            str(entry["id"]),
            str(entry["question"]),
            tuple(map(str, entry.get("answers", ()))),
            source=entry.get("source"),
            teacher=entry.get("teacher"),
            confidence=None if entry.get("confidence") is None else float(entry["confidence"]),
        )
        for entry in record.get("questions", ())
    ]


class SceneIndex:
    """The file stays open, so that preparing it again does not disturb a running dashboard."""

    def __init__(self, path: StrPath) -> None:
        # The usual reader words the message for a missing file, or one of another kind.
        if next(iter_scenes(path), None) is None:
            raise DriveLeoError(f"{path} holds no scenes; make it again with `drive-leo prepare`.")
        self.path = Path(path)
        self._folder = scene_folder(path)
        self._file = self.path.open("rb")
        self._reading = threading.Lock()
        self._lines: list[tuple[int, int]] = []
        self._texts: list[str] = []
        self._positions: dict[str, int] = {}
        self.teachers: set[str] = set()
        try:
            self._scan()
        except BaseException:
            self.close()
            raise

    def _scan(self) -> None:
        offset = 0
        with progress_bar("Indexing scenes", None, "scene") as bar:
            for number, line in enumerate(self._file, 1):
                if line.strip():
                    self._add(line, number, offset)
                    bar.update()
                offset += len(line)

    def _add(self, line: bytes, number: int, offset: int) -> None:
        try:
            record = from_json(line.removeprefix(codecs.BOM_UTF8))
            scene_id = str(record["id"])
            words = [scene_id, record.get("drive") or ""]
            if recording := record.get("recording"):
                words.append(os.path.basename(recording["path"]))
            for question in _questions(record):
                words += [question.question, *question.answers]
                if question.teacher and question.answers:
                    self.teachers.add(question.teacher)
        except (ValueError, LookupError, TypeError, AttributeError):
            parse_scene(line, self._folder, self._where(number))  # raises, and names the fault
            raise
        if (earlier := self._positions.setdefault(clean_text(scene_id), len(self))) != len(self):
            raise DriveLeoError(
                f"{self._where(number)}: the id {scene_id!r} is also on line {self._lines[earlier][0]}; "
                "rename one."
            )
        self._lines.append((number, offset))
        self._texts.append("\n".join(map(str, words)).casefold())

    def _where(self, number: int) -> str:
        return f"{self.path}, line {number}"

    def __len__(self) -> int:
        return len(self._lines)

    def _line(self, position: int) -> bytes:
        with self._reading:
            self._file.seek(self._lines[position][1])
            return self._file.readline()

    def __getitem__(self, position: int) -> Scene:
        return parse_scene(self._line(position), self._folder, self._where(self._lines[position][0]))

    def questions(self, position: int) -> tuple[str, list[Question]]:
        """A scene's id and its questions' texts, without the checks and paths that make parsing slow."""
        record = from_json(self._line(position).removeprefix(codecs.BOM_UTF8))
        return str(record["id"]), _questions(record)

    def position(self, scene_id: str) -> int | None:
        return self._positions.get(clean_text(scene_id))

    def search(self, query: str) -> Sequence[int]:
        """Looks in ids, drives, recordings' names, questions and answers."""
        return search_texts(self._texts, query)

    def close(self) -> None:
        self._file.close()
