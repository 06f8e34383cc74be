"""The questions to be scored, from scenes, a table or DriveLM's file, and predictions lined up with them."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import AnswerFile, quoted
from drive_leo.evaluation.answers.kinds import kind_of
from drive_leo.evaluation.metrics.rules import matches
from drive_leo.evaluation.result_files import is_result_file, read_result
from drive_leo.predictions import Key, Prediction, key_of
from drive_leo.scenes import Frame, Scene, fingerprint, frames_from_images, iter_scenes
from drive_leo.storage.files import StrPath, read_json
from drive_leo.tables import clean_text, iter_table

_DRIVELM_STAGES = ("perception", "prediction", "planning", "behavior")
_COPIED_SHARE = 0.95


@dataclass(frozen=True, slots=True)
class Reference:
    key: Key
    question: str
    answers: tuple[str, ...]
    kind: str
    frames: tuple[Frame, ...]
    tags: tuple[int, ...] = ()
    source: str | None = None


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


def scene_references(scenes: Iterable[Scene]) -> list[Reference]:
    """Every question of the scenes, with or without answers."""
    return [
        Reference(
            key_of(scene.id, q.id),
            q.question,
            q.answers,
            q.category or kind_of(q.question),
            scene.frames,
            q.tags,
            q.source,
        )
        for scene in scenes
        for q in scene.questions
    ]


def _from_result(path: Path) -> list[Reference]:
    result = read_result(path)
    frames = {scene: tuple(Frame(**frame) for frame in shown) for scene, shown in result["frames"].items()}
    return [
        Reference(
            (row["segment_id"], row["question_id"]),
            row["question"],
            tuple(row["references"]),
            row["kind"],
            frames.get(row["segment_id"], ()),
            tuple(row.get("tags", ())),
            row.get("source"),
        )
        for row in result["rows"]
    ]


def _is_drivelm_file(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"key_frames"' in file.read(65536)


def _from_drivelm(path: Path) -> list[Reference]:
    """The challenge's own file, which needs no images to be scored against. An id is a position."""

    def reference(scene: str, number: int, stage: str, pair: Any) -> Reference:
        answers = (clean_text(pair.get("A") or ""),)
        tags = tuple(map(int, pair.get("tag") or ()))
        return Reference((scene, f"{scene}_{number}"), clean_text(pair["Q"]), answers, stage, (), tags)

    try:
        return [
            reference(f"{drive}_{token}", number, *staged)
            for drive, entry in read_json(path).items()
            for token, frame in entry["key_frames"].items()
            for number, staged in enumerate(
                (s, pair) for s in _DRIVELM_STAGES for pair in frame["QA"].get(s, ())
            )
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DriveLeoError(
            f"{path} is not laid out as DriveLM's files are; `drive-leo prepare drivelm` says where."
        ) from None


def _from_table(path: Path) -> list[Reference]:
    """A row a reference, as in LingoQA's val.parquet."""
    found: dict[Key, Reference] = {}
    root = os.path.abspath(path.parent)
    for row in iter_table(
        path, ("question_id", "segment_id", "question", "answer"), ("category", "images", "source")
    ):
        key, question = (row["segment_id"], row["question_id"]), row["question"]
        if not all(key):
            raise DriveLeoError(f"{row.where} lacks its question_id or segment_id; fill it in.")
        if key not in found:
            images = (os.path.normpath(os.path.join(root, image)) for image in row.texts("images"))
            frames = frames_from_images(image for image in images if Path(image).is_relative_to(root))
            kind = row["category"] or kind_of(question)
            found[key] = Reference(key, question, (), kind, frames, source=row["source"].casefold() or None)
        if found[key].question != question:
            raise DriveLeoError(f"{row.where}: the id {key[1]!r} belongs to another question; rename one.")
        found[key] = replace(found[key], answers=found[key].answers + row.texts("answer"))
    return list(found.values())


def read_questions(path: StrPath) -> References:
    """Every question, with or without answers, of scenes, a table, DriveLM's file or a result."""
    path = Path(path)
    if _is_scene_file(path):
        read = scene_references(iter_scenes(path))
    elif _is_drivelm_file(path):
        read = _from_drivelm(path)
    else:
        read = _from_result(path) if is_result_file(path) else _from_table(path)
    if not read:
        raise DriveLeoError(f"{path} holds no reference answers or questions; give a file that has them.")
    items = [replace(item, answers=tuple(filter(str.strip, item.answers))) for item in read]
    return References(os.path.abspath(path), items, [])


def read_references(path: StrPath) -> References:
    asked = read_questions(path)
    scored = [item for item in asked.items if item.answers]
    if not scored:
        raise DriveLeoError(f"{path} holds no reference answers; give scenes or a table that has them.")
    return References(asked.path, scored, [item.key for item in asked.items if not item.answers])


def _fill_scene_ids(path: str, rows: list[Prediction], known: Sequence[Key]) -> list[Prediction]:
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
    example = f"{quoted(question_id)}" + (f" in scene {quoted(scene_id)}" if scene_id else "")
    if len(keys) == 1:
        return f"1 {one} ({example}; {remedy})"
    return f"{len(keys)} {many} (such as {example}; {remedy})"


def _note_older_record(answers: AnswerFile, references: References) -> None:
    """A record that does not identify each question can tell only that something has changed."""
    if not answers.record or "questions" in answers.record:
        return
    then = answers.record["scenes"]
    path = next(filter(_is_scene_file, map(Path, (references.path, then["path"]))), None)
    if path and fingerprint(scene for scene in iter_scenes(path) if scene.questions) != then["fingerprint"]:
        answers.note(
            f"{path} differs from the scenes that {answers.name} was predicted on, and its older record "
            "cannot tell how. If a question was edited, predict again; changed references do no harm."
        )


def _check_not_copied(answers: AnswerFile, references: References, run: Sequence[Prediction | None]) -> None:
    """Answers that all but repeat the references may be a copy of them, under a name that we misread."""
    pairs = [(item, row) for item, row in zip(references.items, run, strict=True) if row]
    if not pairs or answers.record:
        return
    copies = (matches(row.answer, item.answers) for item, row in pairs)
    if answers.unread and sum(copies) >= _COPIED_SHARE * len(pairs) and (rivals := answers.rivals()):
        raise DriveLeoError(
            f"{answers.source}: 'answer' repeats the references, so the model's answers may be in "
            f"{' or '.join(map(repr, rivals[:6]))}; name the model's column with --answer-column."
        )
    if all((row.question or answers.unread) and row.answer in item.answers for item, row in pairs):
        answers.note(
            f"Every answer of {answers.name} is a copy of its reference; check that they are a model's."
        )


def line_up(
    answers: AnswerFile,
    references: References,
    *,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
) -> list[Prediction | None]:
    """Each reference's prediction, or None where it has none and that is allowed."""
    wanted = [item.key for item in references.items]
    known = [*wanted, *references.unscored]
    rows = _fill_scene_ids(answers.source, answers.rows, known)
    first = {row.key: row for row in reversed(rows)}
    run = [first.get(key) for key in wanted]
    # Before the ids are counted, since the remedy for a missing one would hide this.
    for item, row in zip(references.items, run, strict=True):
        if row:
            answers.check(row, item.key[0], item.question)
    uses, is_known = Counter(row.key for row in rows), set(known).__contains__
    problems = []
    if not allow_missing and (
        missing := [key for key in wanted if key not in first and key not in answers.excused]
    ):
        remedy = "--allow-missing counts a missing answer as wrong"
        problems.append(_counted(missing, "question with no row", "questions with no row", remedy))
    if unknown := [key for key in uses if not is_known(key)]:
        problems.append(_counted(unknown, "unknown id", "unknown ids", "check --references"))
    if not allow_duplicates and (repeated := [key for key, count in uses.items() if count > 1]):
        remedy = "--allow-duplicates scores an id's first row"
        problems.append(_counted(repeated, "duplicate id", "duplicate ids", remedy))
    if problems:
        raise DriveLeoError(f"{answers.source} has {' and '.join(problems)}.")
    _note_older_record(answers, references)
    _check_not_copied(answers, references, run)
    return run
