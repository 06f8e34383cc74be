"""The one reader of a run's answers: from any tool's file of them, a result, or a folder of `evaluate`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.cells import reopened
from drive_leo.evaluation.answers.columns import Columns
from drive_leo.evaluation.answers.other_tools import Held, Table, read_other
from drive_leo.evaluation.answers.prompts import has_instructions_around, letters
from drive_leo.evaluation.answers.references import quoted
from drive_leo.evaluation.answers.sheets import Sheet
from drive_leo.evaluation.result_files import (
    PREDICTIONS_FILE,
    RESULT_FILE,
    Result,
    is_result_file,
    read_result,
)
from drive_leo.predictions import (
    OFFICIAL_COLUMNS,
    Key,
    Prediction,
    key_of,
    question_digest,
    read_predictions,
    read_record,
    with_details,
)
from drive_leo.progress import notify
from drive_leo.reasoning import final_answer
from drive_leo.storage.files import StrPath, file_digest

_SAYS_NOTHING = (PREDICTIONS_FILE, "generated_predictions.jsonl")
"""What `evaluate` and LLaMA-Factory call the answers in a run's folder."""


def run_name(predictions: StrPath) -> str:
    """The file's name, or its folder's where the name says nothing."""
    path = Path(os.path.abspath(predictions))
    return path.parent.name if path.stem in (Path(name).stem for name in _SAYS_NOTHING) else path.stem


def graded(row: Prediction) -> Prediction:
    """With its final answer as `answer`. Reasoning that never ended has none, and was cut short."""
    final = final_answer(row.answer)
    if final == row.answer:
        return row
    cut_short = row.cut_short or final is None
    return replace(row, answer=final or "", written=row.written or row.answer, cut_short=cut_short)


@dataclass
class AnswerFile:
    """`table` has every row, duplicates included. `notes` says what was decided in reading them.

    `path` is the predictions file, and `scored` the file of a result that holds or lies beside the answers.
    """

    source: str
    path: str
    name: str
    table: Table
    record: dict[str, Any] | None
    scored: Path | None = None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def rows(self) -> list[Prediction]:
        """Each has its final answer. Its ids are empty where the file has none."""
        return list(map(graded, self.table.rows))

    @cached_property
    def _result(self) -> Result | None:
        return read_result(self.scored) if self.scored else None

    @cached_property
    def excused(self) -> set[Key]:
        """The questions that the result has counted as wrong already, for having no row."""
        rows = self._result["rows"] if self._result else []
        return {(row["segment_id"], row["question_id"]) for row in rows if row["answer"] is None}

    def note(self, message: str) -> None:
        if message and message not in self.notes:
            self.notes.append(message)
            notify(message)

    def asks(self, carried: str, question: str) -> bool:
        """Whether what a row says was asked, if it says, is that question."""
        if not (carried and question) or carried == question or letters(carried) == letters(question):
            return True
        if self.table.is_prompt and letters(question) in letters(carried):
            return True
        if has_instructions_around(carried, question):
            self.note(f"{Path(self.source).name} has instructions around the references' questions.")
            return True
        return False

    def check(self, row: Prediction, scene_id: str, question: str) -> None:
        """Refuse an answer that the file, or the record beside it, shows to be to another question."""
        if self.record:
            scene_id, question_id = key_of(scene_id, row.question_id)
            asked = self.record.get("questions", {}).get(scene_id, {}).get(question_id)
            if asked not in (None, question_digest(question)):
                raise DriveLeoError(
                    f"{self.source}: question {quoted(question_id)} in scene {quoted(scene_id)} is now "
                    f"{quoted(question)}, which is not what predict asked; predict again with another --out, "
                    "or give the questions as they were."
                )
        if not self.asks(row.question, question):
            otherwise = ", or remove that column if it does not hold the questions" * self.table.is_prompt
            raise DriveLeoError(
                f"{self.source}: the id {quoted(row.question_id)} answers {quoted(row.question)}, but in the "
                f"references it asks {quoted(question)}; give the references that it was made for{otherwise}."
            )

    def references(self) -> StrPath | None:
        """What the answers were made for or scored against. A result stands in where that is gone."""
        if self._result and self._result["references"].get("held"):
            return self.scored
        places = [self.record["scenes"]["path"]] if self.record else []
        if self._result:
            places = [self._result["references"]["path"], *places]
        if found := next(filter(os.path.isfile, places), None):
            return str(found)
        if self.scored:
            self.note(f"{places[0]} is gone, so the references are those that {self.scored} holds.")
            return self.scored
        if places:
            raise DriveLeoError(f"{self.source} answers {places[0]}, which is gone; give --references.")
        return None


def _from_result(source: StrPath, path: Path) -> AnswerFile:
    result = read_result(path)
    answered = [row for row in result["rows"] if row["answer"] is not None]
    rows = [
        Prediction(
            row["segment_id"],
            row["question_id"],
            row["answer"],
            cut_short=row.get("cut_short", False),
            written=row.get("written", ""),
            question=row["question"],
        )
        for row in answered
    ]
    held = [
        Held(
            f"row {number}",
            row["question"],
            tuple(row["references"]),
            row["segment_id"],
            (row["picture"],) if "picture" in row else (),
        )
        for number, row in enumerate(answered, 1)
    ]
    table = Table(with_details(result["predictions"], rows), held)
    return AnswerFile(str(source), result["predictions"], result["name"], table, result["run"], path)


def _read(
    source: StrPath, named: dict[str, str], unused: dict[str, DriveLeoError | None], limit: int | None
) -> AnswerFile:
    """`named` has the columns that options name. `unused` gets None for each that this file has."""
    path, scored = Path(source), None
    if path.is_dir():
        scored = path / RESULT_FILE if (path / RESULT_FILE).is_file() else None
        inside = next((path / name for name in _SAYS_NOTHING if (path / name).is_file()), None)
        if inside is None:
            if scored is None:
                raise DriveLeoError(f"{source} holds no {PREDICTIONS_FILE}; give a folder of `evaluate`.")
            return _from_result(source, scored)
        path = inside
    elif is_result_file(path):
        return _from_result(source, path)
    record, sheet = read_record(path), Sheet(str(path), limit)
    if not sheet.header:
        raise DriveLeoError(f"{path} is empty; give a file that holds answers.")
    columns = Columns(str(path), sheet.header)
    found = {option: columns.find(name) for option, name in named.items()}
    for option, column in found.items():
        unused[option] = None if column else unused.get(option, columns.missing(named[option], option))
    if sheet.header == list(OFFICIAL_COLUMNS) or {*OFFICIAL_COLUMNS, "yes_probability"} <= set(sheet.header):
        rows = read_predictions(path, limit=limit)
        if not record:
            texts = zip(rows, reopened([row.answer for row in rows], [False] * len(rows)), strict=True)
            rows = [row if text is row.answer else replace(row, answer=text) for row, text in texts]
        table = Table(rows, [])
    else:
        try:
            table = read_other(sheet, columns, found.get("--answer-column"), found.get("--reference-column"))
        except DriveLeoError as error:
            raise unused.get("--answer-column") or error from None
    answers = AnswerFile(str(path), os.path.abspath(path), run_name(path), table, record, scored)
    if record and not limit and record.get("digest") not in (None, file_digest(path)):
        answers.note(f"{path.name} has changed since predict wrote it.")
    return answers


def read_answer_files(
    sources: Sequence[StrPath],
    answer_column: str | None = None,
    reference_column: str | None = None,
    limit: int | None = None,
) -> list[AnswerFile]:
    """A column that is named is taken from each of the files that have it, and one of them must.

    `limit` reads no more than so many rows of a table, for a first look.
    """
    options = {"--answer-column": answer_column, "--reference-column": reference_column}
    named = {option: name for option, name in options.items() if name is not None}
    unused: dict[str, DriveLeoError | None] = {}
    files = [_read(source, named, unused, limit) for source in sources]
    if error := next(filter(None, unused.values()), None):
        raise error
    return files
