"""Digests, by which stored work is matched to all that decided it."""

import hashlib
import json
import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from drive_leo.storage.files import StrPath, file_digest

CLOCK_TICK_NS = 2 * 10**9
"""The coarsest that a file system's times are. Within it, a file can change and keep its times."""


def digest_of(value: Any) -> str:
    """Of anything that JSON holds. The order of a mapping's keys does not count."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def content_digest(path: StrPath) -> str:
    """Of a file's bytes, or a folder's names and files. A file is read again only once it has changed."""
    if os.path.isdir(path):
        files = (each for each in Path(path).rglob("*") if each.is_file())
        return digest_of({each.relative_to(path).as_posix(): content_digest(each) for each in files})
    status = os.stat(path)
    if time.time_ns() - status.st_ctime_ns < CLOCK_TICK_NS:
        return file_digest(path)
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _remembered(os.path.abspath(path), version)


@lru_cache(maxsize=1 << 18)
def _remembered(path: str, _version: tuple[int, ...]) -> str:
    return file_digest(path)
