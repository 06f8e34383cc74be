"""Finding the files that a source names, without leaving the data set's root."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.storage.files import StrPath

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
_SYSTEM_NAMES = {
    *("__macosx", "$recycle.bin", "recycler", "system volume information", "lost+found", "lost.dir"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "thumbs.db", "desktop.ini"),
}
_NUSCENES_FOLDERS = ("nuscenes/samples", "samples", "val_data")
_DECIMAL = re.compile(r"((?<![\d.])\d+\.\d+(?!\.?\d)|\d+)")


def plain_spaces(text: str) -> str:
    """Word processors and web pages put no-break spaces where people typed ordinary ones."""
    return text.replace("\u00a0", " ").replace("\u202f", " ").replace("\u2007", " ")


def folded(name: str) -> str:
    """A name as people compare it: letter case, the storage of accents, spaces and slashes don't count."""
    return plain_spaces(unicodedata.normalize("NFC", name)).casefold().replace("\\", "/")


def natural_order(path: StrPath) -> list[int | str]:
    """A sort key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", folded(os.fspath(path)))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def in_time_order(paths: Iterable[Path]) -> list[Path]:
    """Frames by their names: 1.25 comes before 1.5, unless a pair like 1.1 and 1.10 shows two counters."""

    def key(path: Path) -> tuple[Decimal | str, ...]:
        parts = _DECIMAL.split(folded(path.name))
        return tuple(Decimal(part) if index % 2 else part for index, part in enumerate(parts))

    counted = sorted(paths, key=lambda path: natural_order(path.name))
    return sorted(counted, key=key) if len(set(map(key, counted))) == len(counted) else counted


def is_clutter(name: str) -> bool:
    """Hidden files, and the bins, previews and snapshots that systems add to disks and archives."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


@dataclass
class Listing:
    """The files under a folder, in natural order, and the folders that were passed over, by the reason."""

    files: list[Path] = field(default_factory=list)
    passed: dict[str, list[Path]] = field(default_factory=dict)


def list_files(folder: StrPath, without: Iterable[Path] = (), marker: str | None = None) -> Listing:
    """Follows links. Leaves out the real paths `without`, and inner folders with a file named `marker`."""
    listing, top, ours = Listing(), Path(os.path.realpath(folder)), set(without)
    seen, waiting, linked = set(top.parents), [Path(folder)], list[Path]()
    # Links wait until last, so that a folder goes by its own name where it has one.
    while waiting or linked:
        parent = waiting.pop() if waiting else linked.pop(0)
        real, reason = parent.resolve(), None
        if real != top and real in ours:
            continue
        try:
            entries = sorted(os.scandir(parent), key=lambda entry: entry.name)
        except OSError:
            entries, reason = [], "that can't be opened"
        if real in seen:
            reason = "that a link would repeat"
        elif real != top and is_clutter(parent.name):
            reason = "that are hidden, or a system's bin or previews"
        elif real != top and any(entry.name == marker for entry in entries):
            reason = f"with a {marker}"
        if reason:
            listing.passed.setdefault(reason, []).append(parent)
            continue
        seen.add(real)
        for entry in entries:
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                (linked if entry.is_symlink() else waiting).append(Path(entry))
            elif not is_clutter(entry.name):
                listing.files.append(Path(entry))
    listing.files.sort(key=natural_order)
    return listing


def some_of(names: Sequence[str], shown: int = 5) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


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
        path = _joined(base, name)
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
        if name.startswith(".."):  # From a folder within the first, it would climb to another file.
            bases = [base for base in bases if os.path.dirname(base) != bases[0]]
        return self._first([(base, ending) for ending in _endings(name) for base in bases], name)

    def require_nuscenes(self, bases: list[str], name: str) -> str:
        """Like `require`, for a nuScenes image, also where DriveLM's archives unpack beside its file."""
        tail = "/".join(name.split("/")[-2:])
        unpacked = [
            (base, f"{top}/{tail}") for base in bases for top in _NUSCENES_FOLDERS if self._has(base, top)
        ]
        return self._first(
            [*((base, ending) for ending in _endings(name) for base in bases), *unpacked], name
        )

    def _has(self, base: str, folder: str) -> bool:
        return folder.partition("/")[0] in self._listing(base)

    def _first(self, places: list[tuple[str, str]], name: str) -> str:
        """The first of these files, each a base and a path from it, all of which `name` may mean."""
        refusal, looked = None, dict[str, None]()
        for find in (self.find, self.find_respelled):
            for base, ending in places:
                try:
                    if path := find(base, ending):
                        return path
                    looked[os.path.dirname(_joined(base, ending))] = None
                except DriveLeoError as error:
                    # A reading that leaves the root is the fault only if it finds a file, or if all do.
                    if os.path.lexists(_joined(base, ending)):
                        raise
                    refusal = refusal or error
        if refusal and not looked:
            raise refusal
        raise DriveLeoError(
            f"{name!r} is missing: it is not in {' or '.join(looked)}; put it there, or give --root."
        )


def _joined(base: str, name: str) -> str:
    return os.path.normpath(os.path.join(base, name.replace("\\", "/")))


def _endings(name: str) -> Iterator[str]:
    yield name
    if name.startswith("data/"):
        yield name.removeprefix("data/")
