"""Writing files so that an interruption leaves the old one whole, and where caches go."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `path` only if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise DriveLeoError(f"{path} is a folder; give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: StrPath, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: StrPath) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except FileNotFoundError:
        raise DriveLeoError(f"{path} does not exist; check the path.") from None
    except ValueError as error:
        raise DriveLeoError(f"{path} is not valid JSON ({error}); mend it or write it again.") from None


def check_version(found: object, newest: int, where: StrPath) -> None:
    """Refuse one of our formats if this release cannot know what it means."""
    if not isinstance(found, int) or found < 1:
        raise DriveLeoError(f"{where} has format version {found!r}; write it as a whole number, such as 1.")
    if found > newest:
        raise DriveLeoError(
            f"{where} has format version {found!r}, but this release reads up to {newest}; upgrade drive-leo."
        )


def file_digest(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Where files that can be made again are kept: DRIVE_LEO_CACHE, or else the user's cache."""
    if chosen := os.environ.get("DRIVE_LEO_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drive-leo"
