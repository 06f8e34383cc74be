"""A result as a file."""

from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.storage.files import StrPath, check_version, read_json

RESULT_FORMAT_VERSION = 1
RESULT_FILE = "result.json"
PREDICTIONS_FILE = "predictions.csv"
_REQUIRED = {"version", "name", "intervals", "by_kind", "references", "judge", "run", "rows", "frames"}

Result = dict[str, Any]


def _is_whole(value: object) -> bool:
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


def check_result_path(path: StrPath) -> None:
    """Refuse, before any work, to write a result over something else."""
    if Path(path).suffix.lower() != ".json" or (Path(path).exists() and not _is_whole(read_json(path))):
        raise DriveLeoError(f"--out {path} must be a new .json file or an earlier result; give another name.")


def read_result(path: StrPath) -> Result:
    """From a file that `score --out` wrote, or from the folder of `evaluate`."""
    path = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    result: Result = read_json(path)
    if isinstance(result, dict) and "version" in result:
        check_version(result["version"], RESULT_FORMAT_VERSION, path)
    if not _is_whole(result):
        raise DriveLeoError(f"{path} is not a whole result; write one with `drive-leo score --out`.")
    # The first releases wrote none of these.
    return {"model_labelled": 0, "cut_short": None, "statistics": {}} | result
