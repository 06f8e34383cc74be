"""The one reader of a run's answers: from a predictions file, a result, or a folder of `evaluate`."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.options import options_in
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
    answer_column_of,
    key_of,
    question_digest,
    read_predictions,
    read_record,
    with_details,
)
from drive_leo.progress import notify
from drive_leo.storage.files import StrPath, file_digest
from drive_leo.tables import iter_table, table_header

_PICTURE_TAG = re.compile(r"</?(?:image|img|video)[_ ]?\d*>", re.IGNORECASE)
_LONGEST_QUOTE = 200


def quoted(text: str) -> str:
    """For a message. Ids often differ only at one end, so a long text loses its middle."""
    half = _LONGEST_QUOTE // 2
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:half]}…{text[-half:]}")


def run_name(predictions: StrPath) -> str:
    """The file's name, or its folder's where the name says nothing."""
    path = Path(os.path.abspath(predictions))
    return path.parent.name if path.stem == "predictions" else path.stem


def _plain(question: str) -> str:
    return " ".join(_PICTURE_TAG.sub(" ", unicodedata.normalize("NFKC", question)).casefold().split())


def _letters(text: str) -> str:
    return "".join(re.findall(r"\w+", _plain(text)))


def _is_prompt_around(carried: str, question: str) -> bool:
    """Whether a text is the question with instructions around it, which ask and offer nothing more."""
    before, found, after = carried.partition(question)
    whole = question[-1:] in ".?!" and before.rstrip()[-1:] in ".:>]!"
    return bool(found and whole and "?" not in before + after and not options_in(f"{before} {after}"))


@dataclass
class AnswerFile:
    """`rows` has every row, duplicates included. `notes` says what was decided in reading them.

    `path` is the predictions file, and `scored` the file of a result that holds or lies beside the answers.
    `unread` names the file's other columns, if any of them could have been the model's.
    """

    source: str
    path: str
    name: str
    rows: list[Prediction]
    record: dict[str, Any] | None
    scored: Path | None = None
    unread: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)

    @cached_property
    def _result(self) -> Result | None:
        return read_result(self.scored) if self.scored else None

    @cached_property
    def excused(self) -> set[Key]:
        """The questions that the result has counted as wrong already, for having no row."""
        rows = self._result["rows"] if self._result else []
        return {(row["segment_id"], row["question_id"]) for row in rows if row["answer"] is None}

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            notify(message)

    def rivals(self) -> list[str]:
        """The unread columns, but for those that say the same on every row, as a model's name does."""
        rows = list(iter_table(self.path, (), (*self.unread, "id", *OFFICIAL_COLUMNS), keyed=True))
        return [one for one in self.unread if len({row.cells.get(one) for row in rows}) >= min(2, len(rows))]

    def check(self, row: Prediction, scene_id: str, question: str) -> None:
        """Refuse an answer that the file, or the record beside it, shows to be to another question."""
        scene_id, question_id = key_of(scene_id, row.question_id)
        asked = (self.record or {}).get("questions", {}).get(scene_id, {}).get(question_id)
        if asked not in (None, question_digest(question)):
            raise DriveLeoError(
                f"{self.source}: question {quoted(question_id)} in scene {quoted(scene_id)} is now "
                f"{quoted(question)}, which is not what predict asked; predict again with another --out, or "
                "give the questions as they were."
            )
        if row.prompt and _letters(question) not in _letters(row.prompt):
            raise DriveLeoError(
                f"{self.source}: the id {quoted(question_id)} answers the prompt {quoted(row.prompt)}, but "
                f"in the references it asks {quoted(question)}; give the references that it was made for, "
                "or remove that column if it does not hold the questions."
            )
        if not row.question or row.question == question:
            return
        carried, wanted = _plain(row.question), _plain(question)
        if re.findall(r"\w+", carried) == re.findall(r"\w+", wanted):
            return
        if not _is_prompt_around(carried, wanted):
            raise DriveLeoError(
                f"{self.source}: the id {quoted(question_id)} answers {quoted(row.question)}, but in the "
                f"references it asks {quoted(question)}; give the references that it was made for."
            )
        self.note(f"{Path(self.source).name} has instructions around the references' questions.")

    def references(self) -> StrPath:
        """What the answers were made for or scored against. A result stands in where that is gone."""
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
        raise DriveLeoError(f"Nothing says which scenes {self.source} answers; give --references.")


def _from_result(source: StrPath, path: Path) -> AnswerFile:
    result = read_result(path)
    rows = [
        Prediction(
            row["segment_id"],
            row["question_id"],
            row["answer"],
            cut_short=row.get("cut_short", False),
            question=row["question"],
        )
        for row in result["rows"]
        if row["answer"] is not None
    ]
    predictions = result["predictions"]
    return AnswerFile(
        str(source), predictions, result["name"], with_details(predictions, rows), result["run"], path
    )


def read_answers(source: StrPath, answer_column: str | None = None) -> AnswerFile:
    """Read answers as `score` does. Call `check` on each row once its question is known."""
    path, scored = Path(source), None
    if path.is_dir():
        scored = path / RESULT_FILE if (path / RESULT_FILE).is_file() else None
        path = path / PREDICTIONS_FILE
        if not path.is_file():
            if scored is None:
                raise DriveLeoError(f"{source} holds no {PREDICTIONS_FILE}; give a folder of `evaluate`.")
            return _from_result(source, scored)
    elif is_result_file(path):
        return _from_result(source, path)
    record = read_record(path)
    if record and answer_column and table_header(path, OFFICIAL_COLUMNS) == list(OFFICIAL_COLUMNS):
        # What predict wrote has one column of answers, so the option is meant for the files given with it.
        notify(f"{path.name} is as predict wrote it, so its answers are read from 'answer'.")
        answer_column = None
    column = answer_column_of(path, answer_column)
    rows = read_predictions(path, column.name)
    answers = AnswerFile(
        str(path), os.path.abspath(path), run_name(path), rows, record, scored, column.unread
    )
    if column.reason:
        answers.note(f"{path.name}: {column.reason}")
    if record and record.get("digest") not in (None, file_digest(path)):
        answers.note(f"{path.name} has changed since predict wrote it.")
    return answers
