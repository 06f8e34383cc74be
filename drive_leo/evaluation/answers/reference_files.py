"""The questions to be scored: from scenes, a table, a benchmark's own file, a result, or beside answers."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import AnswerFile
from drive_leo.evaluation.answers.kinds import kind_of
from drive_leo.evaluation.answers.references import Reference, References, scene_references
from drive_leo.evaluation.benchmarks import drivelm
from drive_leo.evaluation.metrics.rules import final_references
from drive_leo.evaluation.result_files import is_result_file, read_result
from drive_leo.predictions import Key
from drive_leo.scenes import Frame, frames_from_images, iter_scenes
from drive_leo.storage.files import StrPath
from drive_leo.tables import iter_table

_PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


def is_scene_file(path: Path) -> bool:
    if path.suffix.lower() != ".jsonl" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"frames"' in next((line for line in file if line.strip()), b'"frames"')


def _from_result(path: Path) -> tuple[list[Reference], bool]:
    result = read_result(path)
    frames = {scene: tuple(Frame(**frame) for frame in shown) for scene, shown in result["frames"].items()}
    items = [
        Reference(
            (row["segment_id"], row["question_id"]),
            row["question"],
            tuple(row["references"]),
            row["kind"],
            frames.get(row["segment_id"], ()),
            tuple(row.get("tags", ())),
            row.get("source"),
            row.get("state"),
            row.get("picture", ""),
        )
        for row in result["rows"]
    ]
    return items, result["references"].get("held", False)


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
            images = [os.path.normpath(os.path.join(root, image)) for image in row.texts("images")]
            frames = frames_from_images(image for image in images if Path(image).is_relative_to(root))
            kind, source = row["category"] or kind_of(question), row["source"].casefold() or None
            found[key] = Reference(key, question, row.texts("answer"), kind, frames, source=source)
        elif found[key].question != question:
            raise DriveLeoError(f"{row.where}: the id {key[1]!r} belongs to another question; rename one.")
        else:
            found[key] = replace(found[key], answers=found[key].answers + row.texts("answer"))
    return list(found.values())


def read_questions(path: StrPath) -> References:
    """Every question, with or without answers, of scenes, a table, DriveLM's file or a result."""
    path, held = Path(path), False
    if is_scene_file(path):
        read = scene_references(iter_scenes(path))
    elif drivelm.is_question_file(path):
        read = drivelm.read_question_file(path)
    elif is_result_file(path):
        read, held = _from_result(path)
    else:
        read = _from_table(path)
    if not read:
        raise DriveLeoError(f"{path} holds no reference answers or questions; give a file that has them.")
    items = [
        item if (finals := final_references(item.answers)) == item.answers else replace(item, answers=finals)
        for item in read
    ]
    return References(os.path.abspath(path), items, [], held)


def _answered(asked: References) -> References:
    scored = [item for item in asked.items if item.answers]
    if not scored:
        raise DriveLeoError(f"{asked.path} holds no reference answers; give scenes or a table that has them.")
    return replace(asked, items=scored, unscored=[item.key for item in asked.items if not item.answers])


def read_references(path: StrPath) -> References:
    return _answered(read_questions(path))


def held_keys(answers: AnswerFile) -> list[Key]:
    """Ids for a file's own questions. Where it has none, a row's place is its id, and it is its own scene."""
    rows = list(zip(answers.rows, answers.table.held, strict=True))
    asked = {
        (held.scene_id, row.question_id, held.question, held.pictures, held.moment) for row, held in rows
    }
    # An id that several questions share is their picture's.
    own = len({each[:2] for each in asked}) == len(asked) and all(row.question_id for row, _ in rows)
    ids = (row.question_id if own else f"row-{number}" for number, (row, _) in enumerate(rows, 1))
    return [
        (held.scene_id or row.question_id or name, name) for (row, held), name in zip(rows, ids, strict=True)
    ]


def _held_references(answers: AnswerFile) -> References:
    if answers.table.no_references:
        raise answers.table.no_references
    roots = (os.path.dirname(answers.path), os.getcwd())

    @cache
    def frames(pictures: tuple[str, ...]) -> tuple[Frame, ...]:
        """A report holds these, so somebody else's file cannot name pictures from elsewhere."""
        for root in roots:
            paths = [os.path.normpath(os.path.join(root, name)) for name in pictures]
            inside = (path.startswith(root + os.sep) and path.lower().endswith(_PICTURES) for path in paths)
            if all(inside) and all(map(os.path.isfile, paths)):
                return frames_from_images(paths)
        return ()

    items = {
        key: Reference(
            key,
            held.question,
            final_references(held.references),
            held.kind or kind_of(held.question),
            frames(held.pictures),
            picture="".join(held.pictures[-1:]),
        )
        for key, held in zip(held_keys(answers), answers.table.held, strict=True)
    }
    if not any(held.scene_id for held in answers.table.held) and all(a == b for a, b in items):
        answers.note(
            f"{Path(answers.path).name} names no pictures or clips, so each row is a scene of its own; where "
            "several ask about one, the intervals are too narrow."
        )
    return _answered(References(answers.path, list(items.values()), [], held=True))


def references_of(files: Sequence[AnswerFile]) -> References:
    """Those that any of the files was made for; or else a file's own, of the first that names its scenes."""
    if known := next(filter(None, (file.references() for file in files)), None):
        return read_references(known)
    holding = [file for file in files if any(held.references for held in file.table.held)]
    if not any(file.table.rows for file in files):
        raise DriveLeoError(f"{files[0].source} has a header and no rows; give a file that holds answers.")
    if not holding:
        raise DriveLeoError(
            f"Nothing says which scenes {files[0].source} answers, and no column seems to hold references; "
            "give --references, or name the column with --reference-column."
        )
    return _held_references(max(holding, key=lambda file: all(held.scene_id for held in file.table.held)))
