"""Finding the files that a source names, without leaving the data set's root."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
    ".heic",
    ".heif",
)


def folded(name: str) -> str:
    """A name as people compare it: letter case, the storage of accents and the slash don't count."""
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


def natural_order(path: StrPath) -> list[int | str]:
    """A sort key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", folded(os.fspath(path)))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def is_clutter(name: str) -> bool:
    """Hidden files, and what macOS adds to archives and memory cards."""
    return name.startswith(".") or name == "__MACOSX"


def files_under(folder: StrPath, suffixes: tuple[str, ...], without: Path | None = None) -> list[Path]:
    """In natural order. `without` is the real path of a folder to pass over."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if not is_clutter(name) and Path(parent, name).resolve() != without
        ]
        found += [
            Path(parent, name) for name in names if name.lower().endswith(suffixes) and not is_clutter(name)
        ]
    return sorted(found, key=natural_order)


def existing(path: StrPath) -> Path:
    if not os.path.exists(path):
        raise DriveLeoError(f"{path} does not exist; check the path.")
    return Path(path)


def _first_files(folder: str) -> set[str]:
    """The plain files among a folder's first entries: one read, where a clip's frames would take one each."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name for entry in islice(entries, 64) if entry.is_file(follow_symlinks=False)}
    except OSError:
        return set()


class Root:
    """The folder that a source's paths must stay within, with links followed."""

    def __init__(self, folder: StrPath) -> None:
        if not os.path.isdir(folder):
            raise DriveLeoError(f"The root {folder} is not a folder; check --root.")
        self.folder = os.path.realpath(folder)
        self._prefix = os.path.join(self.folder, "")
        self._real_parent = lru_cache(maxsize=256)(os.path.realpath)
        self._real_folder = lru_cache(maxsize=256)(self._resolve)
        self._first_files = lru_cache(maxsize=256)(_first_files)
        self._listing = lru_cache(maxsize=256)(self._list)

    def _resolve(self, folder: str) -> str:
        """`realpath`, which asks the disk once for the parent that many clips' folders share."""
        parent, leaf = os.path.split(folder)
        if leaf in ("", os.pardir) or os.path.islink(folder):
            return os.path.realpath(folder)
        return os.path.join(self._real_parent(parent), leaf)

    def find(self, base: str, name: str) -> str | None:
        """The file that `name` means, read from the real path `base`, or None if there is none."""
        if "\0" in name:
            return None
        path = os.path.normpath(os.path.join(base, name.replace("\\", "/")))
        folder, leaf = os.path.split(path)
        try:
            mode = stat.S_IFREG if leaf in self._first_files(folder) else os.lstat(path).st_mode
        except OSError:
            mode = 0
        if stat.S_ISLNK(mode):
            real, is_file = os.path.realpath(path), os.path.isfile(path)
        else:
            real, is_file = os.path.join(self._real_folder(folder), leaf), stat.S_ISREG(mode)
        if not real.startswith(self._prefix):
            raise DriveLeoError(
                f"{name!r} leads outside the data set's root, {self.folder}; "
                "if you trust it, give a --root that holds both."
            )
        return path if is_file else None

    def find_respelled(self, base: str, name: str) -> str | None:
        """Like `find`, for a name whose letter case or accents were changed by another system."""
        path = base
        for part in name.replace("\\", "/").split("/"):
            path = os.path.normpath(os.path.join(path, self._listing(path).get(folded(part), part)))
        return self.find(base, os.path.relpath(path, base))

    @staticmethod
    def _list(folder: str) -> dict[str, str]:
        return {folded(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}

    def require(self, bases: list[str], name: str) -> str:
        """The first file found from any of `bases`, also with leading folders of `name` dropped.

        Files written for training scripts often begin with where the data lay then, such as `data/`.
        """
        for find in (self.find, self.find_respelled):
            for ending in _endings(name):
                for base in bases:
                    if path := find(base, ending):
                        return path
        raise DriveLeoError(f"{name!r} is not in {' or '.join(bases)}; put it there, or give --root.")


def _endings(name: str) -> Iterator[str]:
    yield name
    if name.startswith("data/"):
        yield name.removeprefix("data/")
