"""Answers from a file that another tool or script wrote, with whatever it says of their questions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.cells import answer_in, as_text, asked_in, literal, references_in, reopened
from drive_leo.evaluation.answers.columns import LAST_TURN, Columns, is_known, spaced
from drive_leo.evaluation.answers.options import options_in
from drive_leo.evaluation.answers.prompts import Asked, pictures_in, without_ending
from drive_leo.evaluation.answers.sheets import Record, Sheet
from drive_leo.evaluation.metrics.rules import choices
from drive_leo.predictions import Prediction
from drive_leo.storage.digests import digest_of

_ROLES = ("id", "place", "segment", "scene", "moment", "question", "prompt", "options", "kind")
_LONGEST_NAME = 1000
_ROTATION = 1_000_000  # VLMEvalKit adds this to a question's index for each rotation of its options.


class Held(NamedTuple):
    """What a row holds besides its answer. `scene` names its clip, and `pictures` may stand in for it."""

    where: str
    question: str = ""
    references: tuple[str, ...] = ()
    scene: str = ""
    pictures: tuple[str, ...] = ()
    kind: str = ""
    moment: str = ""

    @property
    def scene_id(self) -> str:
        """The same for rows that name the same clip, or the same pictures in any order."""
        if self.scene or len(self.pictures) < 2:
            return self.scene or "".join(self.pictures)
        return f"{max(self.pictures)} and others ({digest_of(sorted(self.pictures))[:8]})"


@dataclass
class Table:
    """A row's `question_id` is empty if the file has no ids, and `held` runs beside the rows.

    `taken` says which columns were read. `unknown` names others that vary, and so may be a model's.
    `no_references` is the reason why its own references cannot be used, if they cannot. `is_prompt` says that
    the questions' column is a prompt's, which may hold much besides.
    """

    rows: list[Prediction]
    held: list[Held]
    answer_note: str = ""
    taken: str = ""
    unknown: list[str] = field(default_factory=list)
    no_references: DriveLeoError | None = None
    is_prompt: bool = False


def _options(record: Record, columns: Sequence[str], listed: str | None) -> list[str]:
    value = [record.get(name) for name in columns] or literal(record.get(listed or ""))
    if isinstance(value, dict):
        value = list(value.values())
    return list(map(as_text, value)) if isinstance(value, list | tuple) else [as_text(value)]


def _with_options(question: str, options: Sequence[str]) -> str:
    if not any(options) or options_in(question):
        return question
    if options_in("\n".join(options)) or len(options) == 1:
        return "\n".join([question, *options])
    lines = (f"{letter}. {text}" for letter, text in zip(ascii_uppercase, options, strict=False) if text)
    return "\n".join([question, *lines])


def _short(name: str) -> str:
    """A picture that is in the file itself is known by its digest."""
    return name if len(name) < _LONGEST_NAME else digest_of(name)[:16]


def _lettered_too(held: list[Held], answers: Sequence[str], path: str) -> list[Held]:
    """References that are places among the options gain their letters."""
    placed = {
        row: (int(each.references[0]), options)
        for row, each in enumerate(held)
        if len(each.references) == 1 and re.fullmatch(r"\d", each.references[0])
        if (options := options_in(each.question))
    }
    if all(choices(held[row].question, held[row].references, "") for row in placed):
        return held  # The numbers are the options' own texts.
    starts = [n for n in (0, 1) if all(0 <= place - n < len(own) for place, own in placed.values())]
    if len(starts) == 1:
        letters = {row: ascii_uppercase[place - starts[0]] for row, (place, _) in placed.items()}
        return [
            each._replace(references=(*each.references, letters[row])) if row in letters else each
            for row, each in enumerate(held)
        ]
    if all(answers[row].isdecimal() for row in placed):
        return held
    raise DriveLeoError(
        f"{path}: its references are places among the options, and nothing says whether they count from 0 or "
        "from 1; write them as letters."
    )


def _merged(rows: list[Prediction], held: list[Held]) -> tuple[list[Prediction], list[Held]]:
    """Rows that differ only in their reference are one question, as in LingoQA's table.

    Where no scene is named, two that take different options cannot be.
    """
    if len({row.question_id for row in rows}) == len(rows):
        return rows, held
    kept: dict[object, tuple[Prediction, Held]] = {}
    for place, (row, each) in enumerate(zip(rows, held, strict=True)):
        key = (row.question_id, row.answer, each.question, each.scene, each.pictures, each.moment)
        same: object = key if row.question_id and each.references else place
        if same in kept:
            first = kept[same][1]
            picks = {choices(each.question, one.references, "") for one in (first, each)} - {None}
            if each.scene_id or len(picks) < 2:
                each = first._replace(references=first.references + each.references)
            else:
                same = place
        kept[same] = row, each
    return [row for row, _ in kept.values()], [each for _, each in kept.values()]


def _check_references(
    path: str, found: list[str], records: Sequence[Record], held: Sequence[Held], columns: Columns
) -> None:
    """Several columns are no rivals if they are numbered, or say the same."""
    if len({re.sub(r"[\d ]+$", "", spaced(name)) for name in found}) > 1 and any(
        len({as_text(record.get(name)) for name in found}) > 1 for record in records
    ):
        raise columns.ambiguous_references(found)
    texts = {text for each in held for text in each.references}
    if any("<bbox>" in text and "</bbox>" not in text for text in texts):
        raise DriveLeoError(
            f"{path}: its references hold <bbox> in their boxes' places; write the boxes there, on the scale "
            "of the model's answers."
        )
    if len(texts) == 1 and len(held) > 1 and is_known(name := min(texts)) and name.isidentifier():
        raise DriveLeoError(
            f"{path}: every reference is {name!r}, which is a column's name; give --references, or name the "
            "column with --reference-column."
        )


def _taken(path: str, columns: Columns, roles: dict[str, Sequence[str | None]], rivals: str) -> str:
    said = (
        f"{role} from {', '.join(name if name == LAST_TURN else repr(name) for name in names if name)}"
        + rivals * (role == "answers")
        for role, names in roles.items()
        if any(names)
    )
    tool = f", laid out as {columns.layout.tool} writes it" if columns.layout else ""
    return f"{Path(path).name}{tool}: {'; '.join(said)}. --answer-column and --reference-column take others."


def _answers(path: str, column: str, wheres: Sequence[str], records: Sequence[Record]) -> list[str]:
    answers = []
    for where, record in zip(wheres, records, strict=True):
        try:
            answers.append(answer_in(record[column], column))
        except DriveLeoError as error:
            raise DriveLeoError(f"{path}, {where}: {error}") from None
    return answers


def _references(names: Sequence[str], records: Sequence[Record], columns: Columns) -> list[tuple[str, ...]]:
    def one_text(cell: object) -> tuple[str, ...]:
        """A trainer's label is what the model should write, even where that is a list."""
        return (without_ending(as_text(cell)),) if isinstance(cell, str) else references_in(cell)

    read = one_text if columns.layout and columns.layout.trains else references_in
    return [tuple([text for name in names for text in read(row.get(name)) if text]) for row in records]


def read_other(
    sheet: Sheet, columns: Columns, answer_column: str | None, reference_column: str | None
) -> Table:
    """The two columns are as the header has them, or None to be told by their names."""
    path = sheet.path
    answer, passed_over = (answer_column, []) if answer_column else columns.answer([reference_column or ""])
    truths = [reference_column] if reference_column else columns.references(answer)
    if answer in truths:
        raise DriveLeoError(
            f"{path}: {answer!r} cannot hold the answers and their references; name two columns."
        )
    role = {name: columns.role(name, [answer, *truths]) for name in _ROLES}
    shown_in = columns.picture_columns([answer, *truths])
    identity, question_column = role["id"] or role["place"], role["question"] or role["prompt"]
    unknown = columns.unknown(answer) if spaced(answer) == "answer" and not answer_column else []
    wanted = dict.fromkeys(filter(None, [*role.values(), *shown_in, *truths, *columns.options, *unknown]))
    wheres, records = tuple(zip(*sheet.rows(answer, list(wanted)), strict=True)) or ((), ())
    if (answer, truths) == ("response", [LAST_TURN]) and all(r[answer] == r.get(LAST_TURN) for r in records):
        truths = []  # ms-swift ends each conversation on the model's own answer.

    def cells(name: str | None) -> list[str]:
        return [as_text(record.get(name)) for record in records] if name else [""] * len(records)

    ids, segments, scenes = cells(identity), cells(role["segment"]), cells(role["scene"])
    if role["id"] and any(ids) and not all(ids):
        raise DriveLeoError(
            f"{path}, {wheres[ids.index('')]} has no {identity}; fill it in or remove the row."
        )
    indexed = identity == "index" and columns.layout and all(map(str.isdecimal, ids))
    if indexed and not (shown_in or any(scenes)) and max(map(int, ids), default=0) >= _ROTATION:
        scenes = [str(int(each) % _ROTATION) for each in ids]
    asked = [asked_in(r.get(question_column)) for r in records] if question_column else [Asked("")] * len(ids)
    questions = [each.question for each in asked]
    if columns.options or role["options"]:
        options = (_options(record, columns.options, role["options"]) for record in records)
        questions = list(map(_with_options, questions, options))
    pictures = [each.pictures for each in asked]
    if shown_in:
        named = (pictures_in([literal(record.get(name)) for name in shown_in]) for record in records)
        pictures = [tuple(map(_short, own)) or others for own, others in zip(named, pictures, strict=True)]
    written = reopened(_answers(path, answer, wheres, records), [each.opened for each in asked])
    held = list(
        map(
            Held,
            wheres,
            questions,
            _references(truths, records, columns),
            (segment or scene for segment, scene in zip(segments, scenes, strict=True)),
            pictures,
            cells(role["kind"]),
            cells(role["moment"]),
        )
    )
    # One prompt for every row may be the system's, so it is not held against the references' questions.
    checked = bool(role["question"]) or len(set(questions)) > 1
    rows = [
        Prediction(segment, question_id, text, question=question * checked)
        for segment, question_id, text, question in zip(
            segments, ids if all(ids) else repeat(""), written, questions, strict=False
        )
    ]
    no_references = None
    try:
        _check_references(path, truths, records, held, columns)
        held = _lettered_too(held, written, path)
    except DriveLeoError as error:
        no_references = error
    rivals = "".join(f", not {other!r}" for other in passed_over)
    answer_note = f"{Path(path).name}: the model's answers are read from {answer!r}{rivals}; "
    roles: dict[str, Sequence[str | None]] = {
        "answers": [answer],
        "references": truths,
        "questions": [question_column],
        "options": columns.options or [role["options"]],
        "ids": [identity],
        "scenes": [role["segment"] or role["scene"]] if role["segment"] or role["scene"] else shown_in,
        "kinds": [role["kind"]],
    }
    return Table(
        *_merged(rows, held),
        f"{answer_note}--answer-column takes another." * (not answer_column and spaced(answer) != "answer"),
        _taken(path, columns, roles, rivals),
        [name for name in unknown if len(set(cells(name))) >= min(2, len(rows))],
        no_references,
        is_prompt=not role["question"],
    )
