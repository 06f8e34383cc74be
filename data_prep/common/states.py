"""The car's state as tables and conversations hold it."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from pydantic import JsonValue

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import State

# 007 is a name, and so is anything that a comma might make thousands.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,17})(?:\.\d+|,(?:\d\d?|\d{4,}))?(?:[eE][-+]?\d+)?|-?0,\d{3}")
_PAIRS = re.compile(r"(?:[;\n]|,(?=\s*[^\W\d][\w ]*[=:]))\s*")
_PAIR = re.compile(r"([^\W\d][\w /()-]*?)\s*[=:]\s*(.+)")


def state_key(column: str) -> str:
    """`Speed (km/h)` becomes `speed_km_h`."""
    return re.sub(r"[\W_]+", "_", column.casefold()).strip("_")


def state_value(cell: str) -> JsonValue:
    """A number or a truth value where the cell holds one, and else its text."""
    if _NUMBER.fullmatch(cell) and math.isfinite(number := float(cell.replace(",", "."))):
        return int(cell) if cell.lstrip("+-").isdigit() else number
    return {"true": True, "false": False}.get(cell.casefold(), cell)


def literal(value: Any) -> Any:
    """A list or an object that is kept as text, in JSON or as pandas saves it. Anything else stays."""
    for read in (json.loads, ast.literal_eval) if isinstance(value, str) and value[:1] in ("[", "{") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return json.loads(json.dumps(read(value), allow_nan=False))
    return value


def parse_state(text: str) -> State:
    """From JSON, a Python dict, or `speed_mps=8.1; command=turn left`."""
    if isinstance(state := literal(text), dict):
        return {key: value for key, value in state.items() if value is not None}
    pairs = [_PAIR.fullmatch(part.strip()) for part in _PAIRS.split(text) if part.strip()]
    if not all(pairs):
        raise DriveLeoError(
            f"the state {text[:60]!r} is no mapping; write it as "
            '{"speed_mps": 8.1} or speed_mps=8.1; gear=D.'
        )
    return {pair[1]: state_value(pair[2]) for pair in pairs if pair}
