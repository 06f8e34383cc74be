"""Writing files so that an interruption leaves the old one whole, and where caches go."""

import errno
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError, WriteError

StrPath = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS)


@contextmanager
def writing_to(path: StrPath) -> Iterator[None]:
    """Turn a lack of room into one line that names `path`, in whatever error a library has wrapped it."""
    try:
        yield
    except DriveLeoError:
        raise
    except Exception as error:
        said = f"{error} {error.__cause__} {error.__context__}"
        for reason in map(os.strerror, _NO_ROOM):
            if reason in said:
                raise WriteError(
                    f"{path} could not be written ({reason}); make room or lift the limit, and run it again."
                ) from None
        raise


def aside(path: Path, key: str) -> Path:
    """A hidden name beside `path`, with its suffix, from which libraries tell the format."""
    return path.with_name(f".{key[:12]}.partial{path.suffix}")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def check_written(partial: Path, path: Path) -> None:
    """Make sure that a file or a folder's files are whole, and as open to others as the user would have."""
    for file in (each for each in (partial, *partial.rglob("*")) if each.is_file() and not each.is_symlink()):
        status = file.stat()
        if status.st_nlink > 1:
            continue  # A link to someone's file, of which nothing was written.
        if status.st_mode & stat.S_IWUSR:
            # Pillow overlooks a write that stopped short. What stopped it would stop one more byte too.
            with file.open("ab", buffering=0) as opened:
                opened.write(b"\0")
                opened.truncate(status.st_size)
        if stat.S_IMODE(status.st_mode) == 0o600:  # As safetensors leaves its files, whatever the umask.
            file.chmod(_usual_mode(file))
    if partial.is_file() and path.is_file() and partial.stat().st_nlink == 1:
        shutil.copymode(path, partial)


def _usual_mode(beside: Path) -> int:
    """Python reads the umask only by setting it, which other threads would feel."""
    (probe := aside(beside, uuid.uuid4().hex)).touch()
    try:
        return stat.S_IMODE(probe.stat().st_mode)
    finally:
        probe.unlink()


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path for a file or a new folder, which becomes `path` only if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise DriveLeoError(f"{path} is a folder; give the name of a file to write.")
    partial = aside(path, uuid.uuid4().hex)
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            check_written(partial, path)
            partial.replace(path)
        finally:
            remove(partial)


def write_bytes(path: StrPath, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: StrPath, text: str) -> None:
    write_bytes(path, text.encode())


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
