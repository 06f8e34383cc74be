"""Answers from a file that another tool or script wrote, with whatever it says of their questions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from statistics import median
from string import ascii_uppercase
from typing import Any, NamedTuple

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.columns import LAST_TURN, Columns, spaced
from drive_leo.evaluation.answers.options import options_in
from drive_leo.evaluation.answers.prompts import (
    Asked,
    in_conversation,
    in_prompt,
    is_conversation,
    pictures_in,
    without_ending,
)
from drive_leo.evaluation.answers.sheets import Record, Sheet, literal
from drive_leo.predictions import Prediction
from drive_leo.reasoning import CLOSING, OPENING
from drive_leo.storage.digests import digest_of
from drive_leo.tables import clean_text

_FAILED = "Failed to obtain answer via API"  # VLMEvalKit writes this in an answer's place.
_NUMERAL = re.compile(r"[(\[]*[-+]?\.?\d[-+\d.e, ()\[\]]*")
_SHORTEST_REASONING = 200
_LONGEST_NAME = 1000


class Held(NamedTuple):
    """What a row holds besides its answer. `scene` names its clip, and `pictures` may stand in for it."""

    where: str
    question: str = ""
    references: tuple[str, ...] = ()
    scene: str = ""
    pictures: tuple[str, ...] = ()
    kind: str = ""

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


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        parts = list(value.values() if isinstance(value, dict) else value)
        return any(map(_is_numeric, parts)) and (isinstance(value, dict) or all(map(_is_numeric, parts)))
    return bool(_NUMERAL.fullmatch(str(value)))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_as_text(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    return "" if value is None or value != value else str(value)


def _are_letters(texts: Sequence[Any]) -> bool:
    return all(text in tuple(ascii_uppercase[:10]) for text in texts) and len(set(texts)) == len(texts)


def _answer(value: Any, column: str, where: str) -> str:
    """Tools wrap one answer in lists, and scripts keep a path or a box as numbers."""
    while isinstance(value, list | tuple) and len(value) < 2:
        value = value[0] if value else ""
    if isinstance(value, list | tuple) and _are_letters(value):
        return ", ".join(value)
    if isinstance(value, dict) and not _is_numeric(value):
        example = f"{column}.{next(iter(value), 'KEY')}"
        raise DriveLeoError(
            f"{where}: {column} holds an object; name its key, as in --answer-column {example}."
        )
    if isinstance(value, list | tuple) and not _is_numeric(value):
        raise DriveLeoError(
            f"{where}: {column} holds {len(value)} answers or likelihoods; give a file of one written answer "
            "a question."
        )
    text = without_ending(_as_text(value))
    return "" if text.startswith(_FAILED) else text


def _is_shape(values: Sequence[Any]) -> bool:
    if not _is_numeric(values):
        return False
    try:
        numbers = list(map(float, values))
    except (TypeError, ValueError):
        return True
    return len(numbers) == 4 and numbers[0] < numbers[2] and numbers[1] < numbers[3]


def _references(value: Any) -> tuple[str, ...]:
    """A list is of several right answers, unless it is a path, a box, or the letters that are all right."""
    if not isinstance(value := literal(value), list | tuple):
        return (without_ending(_as_text(value)),)
    if len(value) > 1 and _are_letters(value):
        return (", ".join(value),)
    if _is_shape(value):
        return (_as_text(value),)
    return tuple(_as_text(each.get("answer", each) if isinstance(each, dict) else each) for each in value)


def _asked(value: Any) -> Asked:
    if isinstance(value, Asked):
        return value
    if is_conversation(value := literal(value)):
        return in_conversation(value)
    while isinstance(value, list | tuple):  # A request's arguments begin with its prompt.
        value = value[0] if value else ""
    return in_prompt(_as_text(value))


def _options(record: Record, columns: Sequence[str], listed: str | None) -> list[str]:
    value = [record.get(name) for name in columns] or literal(record.get(listed or ""))
    if isinstance(value, dict):
        value = list(value.values())
    return list(map(_as_text, value)) if isinstance(value, list | tuple) else [_as_text(value)]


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


def _reopened(answers: list[str], opened: Sequence[bool]) -> list[str]:
    """Put back the opening tag that the prompt held, so that reasoning which never ended is seen.

    Where the prompt is not known, most answers have only a closing tag, and the longest have none.
    """
    closed = [text.index(CLOSING) for text in answers if CLOSING in text and OPENING not in text]
    long = max(_SHORTEST_REASONING, median(closed)) if 2 * len(closed) > len(answers) else float("inf")
    return [
        OPENING + text if (own or len(text) > long) and OPENING not in text else text
        for text, own in zip(answers, opened, strict=True)
    ]


def _lettered_too(held: list[Held], options: Sequence[Sequence[str]]) -> list[Held]:
    """References that are places among the options gain their letters, if it is plain how they count."""
    pairs = [(each.references[0], own) for each, own in zip(held, options, strict=True) if each.references]
    if not pairs or not all(text.isdecimal() and len(text) == 1 and len(own) > 1 for text, own in pairs):
        return held
    starts = [n for n in (0, 1) if all(0 <= int(text) - n < len(own) for text, own in pairs)]
    if len(starts) != 1 or all(text in own for text, own in pairs):
        return held
    return [
        each._replace(
            references=(*each.references, *(ascii_uppercase[int(t) - starts[0]] for t in each.references[:1]))
        )
        for each in held
    ]


def _merged(rows: list[Prediction], held: list[Held]) -> tuple[list[Prediction], list[Held]]:
    """Rows that differ only in their reference are one question, as in LingoQA's table."""
    kept: dict[object, tuple[Prediction, Held]] = {}
    for place, (row, each) in enumerate(zip(rows, held, strict=True)):
        key = (row.question_id, row.answer, each.question, each.scene, each.pictures)
        same: object = key if row.question_id and each.references else place
        if same in kept:
            each = kept[same][1]._replace(references=kept[same][1].references + each.references)
        kept[same] = row, each
    return [row for row, _ in kept.values()], [each for _, each in kept.values()]


def _settled(found: list[str], records: Sequence[Record], columns: Columns) -> DriveLeoError | None:
    """Several columns are no rivals if they are numbered, or say the same."""
    if len({re.sub(r"[\d ]+$", "", spaced(name)) for name in found}) <= 1:
        return None
    if all(len({_as_text(record.get(name)) for name in found}) == 1 for record in records):
        return None
    return columns.ambiguous_references(found)


def _taken(path: str, columns: Columns, roles: dict[str, Sequence[str | None]]) -> str:
    said = (
        f"{role} from {', '.join(name if name == LAST_TURN else repr(name) for name in names if name)}"
        for role, names in roles.items()
        if any(names)
    )
    tool = f", laid out as {columns.layout.tool} writes it" if columns.layout else ""
    return f"{Path(path).name}{tool}: {'; '.join(said)}. --answer-column and --reference-column take others."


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
    role = {
        name: columns.role(name, [answer, *truths])
        for name in ("id", "place", "segment", "scene", "pictures", "question", "prompt", "options", "kind")
    }
    identity, asked_in = role["id"] or role["place"], role["question"] or role["prompt"]
    unknown = columns.unknown(answer) if spaced(answer) == "answer" and not answer_column else []
    wanted = dict.fromkeys(filter(None, [*role.values(), *truths, *columns.options, *unknown]))
    wheres, records = tuple(zip(*sheet.rows(answer, list(wanted)), strict=True)) or ((), ())

    def cells(name: str | None) -> list[str]:
        return [_as_text(record.get(name)) for record in records] if name else [""] * len(records)

    ids, segments = cells(identity), cells(role["segment"])
    if role["id"] and any(ids) and not all(ids):
        raise DriveLeoError(
            f"{path}, {wheres[ids.index('')]} has no {identity}; fill it in or remove the row."
        )
    asked = [_asked(record.get(asked_in)) for record in records] if asked_in else [Asked("")] * len(records)
    has_options = columns.options or role["options"]
    options = [_options(r, columns.options, role["options"]) if has_options else [] for r in records]
    written = _reopened(
        [
            _answer(record[answer], answer, f"{path}, {where}")
            for where, record in zip(wheres, records, strict=True)
        ],
        [each.opened for each in asked],
    )
    held = [
        Held(
            where,
            _with_options(each.question, own),
            tuple(filter(None, (text for name in truths for text in _references(record.get(name))))),
            segment or scene,
            tuple(map(_short, pictures_in(literal(record.get(role["pictures"]))))) or each.pictures,
            kind,
        )
        for where, record, each, own, segment, scene, kind in zip(
            wheres, records, asked, options, segments, cells(role["scene"]), cells(role["kind"]), strict=True
        )
    ]
    # One prompt for every row may be the system's, so it is not held against the references' questions.
    checked = bool(role["question"]) or len({each.question for each in held}) > 1
    rows = [
        Prediction(segment, question_id, text, question=each.question * checked)
        for segment, question_id, text, each in zip(
            segments, ids if all(ids) else repeat(""), written, held, strict=False
        )
    ]
    varies = [name for name in unknown if len(set(cells(name))) >= min(2, len(rows))]
    table = Table(
        *_merged(rows, _lettered_too(held, options)), unknown=varies, is_prompt=not role["question"]
    )
    if not answer_column and spaced(answer) != "answer":
        rivals = "".join(f", not {other!r}" for other in passed_over)
        table.answer_note = (
            f"{Path(path).name}: the model's answers are read from {answer!r}{rivals}; "
            "--answer-column takes another."
        )
    roles: dict[str, Sequence[str | None]] = {
        "answers": [answer],
        "references": truths,
        "questions": [asked_in],
        "options": columns.options or [role["options"]],
        "ids": [identity],
        "scenes": [role["segment"] or role["scene"] or role["pictures"]],
        "kinds": [role["kind"]],
    }
    return replace(
        table, taken=_taken(path, columns, roles), no_references=_settled(truths, records, columns)
    )
