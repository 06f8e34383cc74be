"""A result as a file."""

import os
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.metrics.registry import BUILT_IN
from drive_leo.storage.files import StrPath, check_version, read_json

RESULT_FORMAT_VERSION = 2
RESULT_FILE = "result.json"
PREDICTIONS_FILE = "predictions.csv"
_REQUIRED = {"version", "name", "intervals", "by_kind", "references", "judge", "run", "rows", "frames"}

Result = dict[str, Any]


def is_whole(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= _REQUIRED


def is_result_file(path: StrPath) -> bool:
    """Whether a file is meant as a result, whole or not. Other JSON files hold a list of answers."""
    if Path(path).suffix.lower() != ".json" or not Path(path).is_file():
        return False
    try:
        value = read_json(path)
    except DriveLeoError:
        return False
    if not isinstance(value, dict) or "version" not in value:
        return False
    return "references" in value or not any(isinstance(part, list) and part for part in value.values())


def read_result(path: StrPath) -> Result:
    """From a file that `score --out` wrote, or from the folder of `evaluate`."""
    path = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    result: Result = read_json(path)
    if isinstance(result, dict) and "version" in result:
        check_version(result["version"], RESULT_FORMAT_VERSION, path)
    if not is_whole(result):
        raise DriveLeoError(f"{path} is not a whole result; write one with `drive-leo score --out`.")
    return _upgraded(result) if result["version"] == 1 else result


def _upgraded(result: Result) -> Result:
    """Its `version` stays, since that scored the reasoning along with the answer."""
    metrics = {name: metric.describe() for name, metric in BUILT_IN.items() if name in result["intervals"]}
    return {"model_labelled": 0, "cut_short": None, "statistics": {}, "metrics": metrics} | result


def is_older_result(path: Path, predictions: StrPath) -> bool:
    """Whether a file is a result of these predictions, from before outputs had receipts."""
    result = read_json(path) if is_result_file(path) else {}
    return (
        is_whole(result) and result["version"] == 1 and result["predictions"] == os.path.abspath(predictions)
    )
