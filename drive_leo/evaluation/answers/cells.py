"""What a cell of somebody's file holds: an answer, references or a question, however it is wrapped."""

import ast
import json
import re
from collections.abc import Sequence
from statistics import median
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.prompts import (
    Asked,
    in_conversation,
    in_prompt,
    is_conversation,
    without_ending,
    without_prompt,
)
from drive_leo.reasoning import CLOSING, OPENING
from drive_leo.tables import clean_text

_FAILED = "Failed to obtain answer via API"  # VLMEvalKit writes this in an answer's place.
_NUMERAL = re.compile(r"[(\[]*[-+]?\.?\d[-+\d.e, ()\[\]]*|None|nan")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_LETTERS = tuple("ABCDEFGHIJ")
_LONGEST_LITERAL = 20_000
_SHORTEST_REASONING = 200


def literal(value: Any) -> Any:
    """A list or an object that a table keeps as its Python, NumPy or JSON text; anything else as it is."""
    if type(value) is tuple:
        return list(map(literal, value))
    if not isinstance(value, str) or value[:2] not in ("['", '["', "[{", "{'", '{"'):
        return value
    # NumPy puts no commas between texts, and Python would join them into one.
    spaced = not _QUOTED.sub("", value).strip("[] \n")
    text = f"[{', '.join(_QUOTED.findall(value))}]" if spaced else value
    for read in (json.loads, ast.literal_eval)[: 2 * (len(value) < _LONGEST_LITERAL)]:
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return value


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        parts = list(value.values() if isinstance(value, dict) else value)
        return any(map(_is_numeric, parts)) and (isinstance(value, dict) or all(map(_is_numeric, parts)))
    return bool(_NUMERAL.fullmatch(str(value)))


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_text(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    return "" if value is None or value != value else str(value)


def _are_letters(texts: Sequence[Any]) -> bool:
    return all(text in _LETTERS for text in texts) and len(set(texts)) == len(texts)


def answer_in(value: Any, column: str) -> str:
    """Tools wrap one answer in lists, and scripts keep a path or a box as numbers."""
    if isinstance(value, str) and value[:2] in ("['", '["') and len(listed := literal(value)) == 1:
        value = listed
    while isinstance(value, list | tuple) and len(value) < 2:
        value = value[0] if value else ""
    if isinstance(value, list | tuple) and _are_letters(value):
        return ", ".join(value)
    if isinstance(value, dict) and not _is_numeric(value):
        example = f"{column}.{next(iter(value), 'KEY')}"
        raise DriveLeoError(f"{column} holds an object; name its key, as in --answer-column {example}.")
    if isinstance(value, list | tuple) and not _is_numeric(value):
        raise DriveLeoError(
            f"{column} holds {len(value)} answers or likelihoods; give a file of one written answer "
            "a question."
        )
    text = without_ending(without_prompt(as_text(value)))
    return "" if text.startswith(_FAILED) else text


def _is_shape(values: Sequence[Any]) -> bool:
    """Four numbers are a box unless three agree, as four people who counted would."""
    nested = any(isinstance(each, dict | list | tuple) or str(each)[:1] in "[(" for each in values)
    return _is_numeric(values) and (nested or (len(values) == 4 and max(map(values.count, values)) < 3))


def references_in(cell: Any) -> tuple[str, ...]:
    """A list is of several right answers, unless it is a path, a box, or the letters that are all right."""
    if not isinstance(value := literal(cell), list | tuple):
        return (without_ending(as_text(cell)),)
    if len(value) > 1 and _are_letters(value):
        return (", ".join(value),)
    quoted = isinstance(cell, str) and cell[1] != "{"
    if not quoted and _is_shape(value):
        return (as_text(cell),)
    return tuple(as_text(each.get("answer", each) if isinstance(each, dict) else each) for each in value)


def asked_in(value: Any) -> Asked:
    if isinstance(value, Asked):
        return value
    if is_conversation(value := literal(value)):
        return in_conversation(value)
    while isinstance(value, list | tuple):  # A request's arguments begin with its prompt.
        value = value[0] if value else ""
    return in_prompt(as_text(value))


def reopened(answers: Sequence[str], opened: Sequence[bool]) -> list[str]:
    """Put back the opening tag that the prompt held, so that reasoning which never ended is seen.

    Where the prompt is not known, many answers have only a closing tag, and the longest have none.
    """
    closed = [text.index(CLOSING) for text in answers if CLOSING in text and OPENING not in text]
    many = len(closed) > 1 and 4 * len(closed) >= len(answers)
    long = max(_SHORTEST_REASONING, median(closed)) if many else float("inf")
    return [
        OPENING + text if (own or len(text) > long) and OPENING not in text else text
        for text, own in zip(answers, opened, strict=True)
    ]
