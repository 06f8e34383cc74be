"""Taking up a predictions file where it stopped, and refusing one that another run began."""

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.predictions import OFFICIAL_COLUMNS, Prediction, read_record, record_path, with_details

# Where a model lies and runs, and what it caches, do not make it another model.
_INCIDENTAL = frozenset({"model", "device", "dtype", "feature_cache"})
_REMEDY = "give another --out, or delete the file to start again"


def earlier_record(out: Path) -> dict[str, Any] | None:
    """The record of the run that began `out`, or None where there is nothing to take up."""
    if not out.exists() or not out.stat().st_size:
        return None
    record = read_record(out)
    if record is None:
        raise DriveLeoError(f"{out} exists, with no {record_path(out).name} to say what made it; {_REMEDY}.")
    return record


def _settings(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{inner}", setting) for inner, setting in _settings(value))
        elif name not in _INCIDENTAL:
            yield name, value


def _refuse_changes(out: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{name} was {before.get(name)!r:.60}, and is now {now.get(name)!r:.60}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]
    if changes:
        raise DriveLeoError(f"{out} was begun with other settings ({'; '.join(changes)}); {_REMEDY}.")


def check_same_questions(out: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """All that can be checked before the model is loaded."""
    if before["scenes"]["fingerprint"] != now["scenes"]["fingerprint"]:
        raise DriveLeoError(
            f"{out} was begun on other scenes ({before['scenes']['path']}, as it was then); {_REMEDY}."
        )
    _refuse_changes(out, before["method"], now["method"])


def check_same_model(out: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Compare two descriptions of a model."""
    old, new = dict(_settings(before)), dict(_settings(now))
    if old.pop("weights") == new.pop("weights"):
        _refuse_changes(out, old, new)
        return
    if before["model"] == now["model"]:
        _refuse_changes(out, old, new)
    raise DriveLeoError(f"{out} was begun with another model ({before['model']}, as it was then); {_REMEDY}.")


def finished_rows(out: Path) -> list[Prediction]:
    """The rows exactly as they were written, less a last one that an interruption tore."""
    text = out.read_bytes().decode("utf-8-sig", errors="replace")
    rows: list[list[str]] = []
    try:
        for row in filter(None, csv.reader(io.StringIO(text, newline=""), strict=True)):
            rows.append(row)
        if not text.endswith("\n"):
            del rows[-1:]
    except csv.Error as error:
        if "unexpected end of data" not in str(error):
            rows = []
    if not rows or tuple(rows[0]) != OFFICIAL_COLUMNS or any(len(row) != len(rows[0]) for row in rows):
        raise DriveLeoError(f"{out} is no longer as predict wrote it; {_REMEDY}.")
    return with_details(out, (Prediction(scene, question, answer) for question, scene, answer in rows[1:]))
