"""The questions to be scored, from a scene file or LingoQA's table, and predictions lined up with them."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.kinds import kind_of
from drive_leo.files import StrPath
from drive_leo.predictions import Key, Prediction, key_of, read_predictions
from drive_leo.scenes import Frame, frames_from_images, iter_scenes
from drive_leo.tables import iter_table


@dataclass(frozen=True, slots=True)
class Reference:
    key: Key
    question: str
    answers: tuple[str, ...]
    kind: str
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class References:
    """`unscored` holds the questions that have no reference answer."""

    path: str
    items: list[Reference]
    unscored: list[Key]

    @property
    def fingerprint(self) -> str:
        """The same for a scene file and for the table that it was prepared from."""
        texts = sorted((item.key, item.question, sorted(set(item.answers))) for item in self.items)
        return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


def _is_scene_file(path: Path) -> bool:
    if path.suffix.lower() != ".jsonl" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"frames"' in next((line for line in file if line.strip()), b'"frames"')


def _from_scenes(path: Path) -> list[Reference]:
    return [
        Reference(
            key_of(scene.id, q.id), q.question, q.answers, q.category or kind_of(q.question), scene.frames
        )
        for scene in iter_scenes(path)
        for q in scene.questions
    ]


def _from_table(path: Path) -> list[Reference]:
    """A row a reference, as in LingoQA's val.parquet."""
    found: dict[Key, Reference] = {}
    root = os.path.abspath(path.parent)
    for row in iter_table(path, ("question_id", "segment_id", "question", "answer"), ("category", "images")):
        key, question = (row["segment_id"], row["question_id"]), row["question"]
        if not all(key):
            raise DriveLeoError(f"{row.where} lacks its question_id or segment_id; fill it in.")
        if key not in found:
            images = (os.path.normpath(os.path.join(root, image)) for image in row.texts("images"))
            frames = frames_from_images(image for image in images if Path(image).is_relative_to(root))
            found[key] = Reference(key, question, (), row["category"] or kind_of(question), frames)
        if found[key].question != question:
            raise DriveLeoError(f"{row.where}: the id {key[1]!r} belongs to another question; rename one.")
        found[key] = replace(found[key], answers=found[key].answers + row.texts("answer"))
    return list(found.values())


def read_references(path: StrPath) -> References:
    path = Path(path)
    read = _from_scenes(path) if _is_scene_file(path) else _from_table(path)
    items = [replace(item, answers=tuple(filter(str.strip, item.answers))) for item in read]
    scored = [item for item in items if item.answers]
    if not scored:
        raise DriveLeoError(f"{path} holds no reference answers; give scenes or a table that has them.")
    return References(os.path.abspath(path), scored, [item.key for item in items if not item.answers])


def _fill_scene_ids(path: StrPath, rows: list[Prediction], known: Sequence[Key]) -> list[Prediction]:
    uses = Counter(question_id for _, question_id in known)
    scene_of = {question_id: scene_id for scene_id, question_id in known}
    for row in rows:
        if not row.segment_id and uses[row.question_id] > 1:
            raise DriveLeoError(
                f"{path}: {uses[row.question_id]} scenes have a question {row.question_id!r}; "
                "say which in a segment_id column."
            )
    return [
        row if row.segment_id else replace(row, segment_id=scene_of.get(row.question_id, "")) for row in rows
    ]


def _counted(keys: Sequence[Key], one: str, many: str, remedy: str) -> str:
    scene_id, question_id = keys[0]
    example = f"{question_id!r:.50} in scene {scene_id!r:.50}"
    if len(keys) == 1:
        return f"1 {one} ({example}; {remedy})"
    return f"{len(keys)} {many} (such as {example}; {remedy})"


def line_up(
    path: StrPath, references: References, *, allow_missing: bool = False, allow_duplicates: bool = False
) -> list[Prediction | None]:
    """Each reference's prediction, or None where it has none and that is allowed."""
    wanted = [item.key for item in references.items]
    known = [*wanted, *references.unscored]
    rows = _fill_scene_ids(path, read_predictions(path), known)
    first = {row.key: row for row in reversed(rows)}
    uses, is_known = Counter(row.key for row in rows), set(known).__contains__
    problems = []
    if not allow_missing and (missing := [key for key in wanted if key not in first]):
        remedy = "--allow-missing counts a missing answer as wrong"
        problems.append(_counted(missing, "question with no row", "questions with no row", remedy))
    if unknown := [key for key in uses if not is_known(key)]:
        problems.append(_counted(unknown, "unknown id", "unknown ids", "check --references"))
    if not allow_duplicates and (repeated := [key for key, count in uses.items() if count > 1]):
        remedy = "--allow-duplicates scores an id's first row"
        problems.append(_counted(repeated, "duplicate id", "duplicate ids", remedy))
    if problems:
        raise DriveLeoError(f"{path} has {' and '.join(problems)}.")
    return [first.get(key) for key in wanted]
