"""Predictions and their files: LingoQA's CSV, the record and details beside it, and spreadsheet tables."""

import csv
import hashlib
import io
import json
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Scene
from drive_leo.storage.files import StrPath, check_version, read_json, replacing, write_json, write_text
from drive_leo.tables import TableRow, clean_text, iter_table

RECORD_FORMAT_VERSION = 2
OFFICIAL_COLUMNS = ("question_id", "segment_id", "answer")
TABLE_COLUMNS = ("recording", "time", "question", "answer", "yes_probability", "segment_id", "question_id")
_DETAILS = (
    *("yes_probability", "cut_short", "visual_contribution", "reordered", "confidence", "refused"),
    *("written", "reasoning", "reasoning_cut_short"),
)
# Apostrophes in front count too, so that removing one always gives back the text as it was.
_FORMULA = re.compile(r"['\s]*[=+\-@＝＋－＠]|'*[\t\r]")
# Other people's scripts read the official CSV, so "-3 m" and "-a1" stay, which can call nothing.
_RUNNABLE = re.compile(r"['\s]*(?:[=@＝＠]|[+\-＋－].*?(?:\w\(|[|!]\S))", re.DOTALL)

Key = tuple[str, str]
"""A scene's id and a question's id. A question's id alone is unique only within its scene."""


@dataclass(frozen=True, slots=True)
class Prediction:
    """`reordered` holds the question's answer in each ordering of a Latin square, where one was run.

    `answer` is the final answer, and `written` the whole text, where there is more to it than that.
    `confidence` is the geometric mean of the tokens' probabilities. `question` is what a file that was
    read says was asked, if it says.
    """

    segment_id: str
    question_id: str
    answer: str
    yes_probability: float | None = None
    cut_short: bool = False
    visual_contribution: float | None = None
    reordered: tuple[str, ...] = ()
    confidence: float | None = field(default=None, compare=False)
    refused: bool = False
    question: str = field(default="", compare=False, repr=False)
    written: str = field(default="", repr=False)
    reasoning: str = field(default="", repr=False)
    reasoning_cut_short: bool = field(default=False, repr=False)

    @property
    def key(self) -> Key:
        return key_of(self.segment_id, self.question_id)


class ForeignRecord(DriveLeoError):
    """What has a record's name is something else."""


def key_of(scene_id: str, question_id: str) -> Key:
    """The ids as they come back from a table, which strips them and composes their accents."""
    return clean_text(scene_id), clean_text(question_id)


def question_digest(question: str) -> str:
    """Identifies a question's wording, apart from its white space."""
    return hashlib.sha256(" ".join(clean_text(question).split()).encode(errors="replace")).hexdigest()[:12]


def question_digests(scenes: Iterable[Scene]) -> dict[str, dict[str, str]]:
    """A record's `questions`: by scene and id, what was asked, so that scoring can tell a later edit."""
    return {
        clean_text(scene.id): {clean_text(q.id): question_digest(q.question) for q in scene.questions}
        for scene in scenes
    }


def record_path(predictions: StrPath) -> Path:
    return Path(predictions).with_suffix(".run.json")


def details_path(predictions: StrPath) -> Path:
    return Path(predictions).with_suffix(".details.jsonl")


def versions() -> dict[str, str]:
    """The installed versions of all that decides an answer or a score."""
    names = ("drive-leo", "torch", "transformers", "peft", "pillow", "numpy", "pycocoevalcap", "nltk")
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in names}


def read_record(predictions: StrPath) -> dict[str, Any] | None:
    """What produced a predictions file, or None where it was not `drive-leo predict`."""
    path = record_path(predictions)
    if not path.is_file():
        return None
    try:
        record = read_json(path)
    except DriveLeoError as error:
        raise ForeignRecord(str(error)) from None
    if not isinstance(record, dict) or not {"version", "model", "scenes"} <= record.keys():
        raise ForeignRecord(f"{path} is not the record of a prediction run; remove or rename it.")
    check_version(record["version"], RECORD_FORMAT_VERSION, path)
    return record


def write_record(predictions: StrPath, record: Mapping[str, Any]) -> None:
    write_json(record_path(predictions), {"version": RECORD_FORMAT_VERSION, **record})


def format_rows(predictions: Iterable[Prediction], *, header: bool = False) -> str:
    """Lines of the official CSV."""
    text = io.StringIO()
    writer = csv.writer(text)
    if header:
        writer.writerow(OFFICIAL_COLUMNS)
    for row in predictions:
        cells = row.question_id, row.segment_id, row.answer
        writer.writerow(f"'{cell}" if _RUNNABLE.match(cell) else cell for cell in cells)
    return text.getvalue()


def unguarded(cell: str, formula: re.Pattern[str] = _RUNNABLE) -> str:
    """Without the apostrophe that kept it from running in a spreadsheet."""
    return cell[1:] if cell.startswith("'") and formula.match(cell) else cell


def format_details(predictions: Iterable[Prediction]) -> str:
    """Lines of the details file, for the answers that have more to them than the official columns hold."""
    lines = []
    for row in predictions:
        values = {name: getattr(row, name) for name in _DETAILS}
        details = {name: value for name, value in values.items() if value or isinstance(value, float)}
        if details:
            ids = {"segment_id": row.segment_id, "question_id": row.question_id, "answer": row.answer}
            lines.append(json.dumps({"version": RECORD_FORMAT_VERSION} | ids | details) + "\n")
    return "".join(lines)


def write_predictions(path: StrPath, predictions: Sequence[Prediction]) -> None:
    """Write the official CSV, and the details beside it if there are any."""
    if details := format_details(predictions):
        write_text(details_path(path), details)
    else:
        details_path(path).unlink(missing_ok=True)
    write_text(path, format_rows(predictions, header=True))


def with_details(path: StrPath, predictions: Iterable[Prediction]) -> list[Prediction]:
    """Add the details kept beside `path` to each answer that is still the one they were recorded for."""
    source = details_path(path)
    known: dict[tuple[Key, str], dict[str, Any]] = {}
    # What follows the last line break is a line that an interruption tore.
    lines = source.read_bytes().split(b"\n")[:-1] if source.is_file() else []
    for number, line in enumerate(lines, 1):
        try:
            entry = json.loads(line)
            check_version(entry["version"], RECORD_FORMAT_VERSION, source)
            entry["reordered"] = tuple(entry.get("reordered", ()))
            answered = key_of(entry["segment_id"], entry["question_id"]), clean_text(entry["answer"])
        except (ValueError, KeyError, TypeError):
            raise DriveLeoError(f"{source}, line {number} is damaged; remove that line.") from None
        known[answered] = {name: entry[name] for name in _DETAILS if name in entry}
    if not known:
        return list(predictions)
    return [replace(row, **known.get((row.key, clean_text(row.answer)), {})) for row in predictions]


def _prediction(row: TableRow) -> Prediction:
    texts = [row[name] for name in ("segment_id", "question_id", "answer", "question")]
    if not texts[1]:
        raise DriveLeoError(f"{row.where} has no question_id; fill it in or remove the row.")
    texts = [unguarded(text, _FORMULA if "yes_probability" in row.cells else _RUNNABLE) for text in texts]
    written = row["yes_probability"]
    try:
        probability = float(written.replace(",", ".")) if written else None
        if probability is not None and not 0 <= probability <= 1:
            raise ValueError
    except ValueError:
        raise DriveLeoError(
            f"{row.where}: yes_probability is {written!r}; give a number from 0 to 1."
        ) from None
    return Prediction(texts[0], texts[1], texts[2], probability, question=texts[3])


def read_predictions(path: StrPath, limit: int | None = None) -> list[Prediction]:
    """Every row of a file in the official columns, or of a `predict --table` table, duplicates included.

    A `limit` gives the first rows, with no details.
    """
    rows = iter_table(path, OFFICIAL_COLUMNS, ("question", "yes_probability"))
    read = list(islice(map(_prediction, rows), limit))
    return read if limit else with_details(path, read)


def as_text(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_spreadsheet(path: StrPath, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A CSV, or by its name a TSV, that spreadsheets open with its accents whole and no formula in it."""
    separator = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    with replacing(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerow(map(as_text, columns))
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(as_text, row) for row in rows)


def write_table(path: StrPath, scenes: Iterable[Scene], predictions: Iterable[Prediction]) -> None:
    """A row an answer, with the recording and the second at which its clip ends."""
    answered = {row.key: row for row in predictions}
    rows = []
    for scene in scenes:
        if scene.recording:
            recording, time = scene.recording.path, scene.recording.end
        else:
            recording, time = scene.id, max((frame.time for frame in scene.frames), default=0.0)
        for question in scene.questions:
            if row := answered.get(key_of(scene.id, question.id)):
                yes = "" if row.yes_probability is None else round(row.yes_probability, 6)
                rows.append(
                    (recording, round(time, 3), question.question, row.answer, yes, scene.id, question.id)
                )
    write_spreadsheet(path, TABLE_COLUMNS, rows)
