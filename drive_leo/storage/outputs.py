"""Who may write an output. A command claims it first, and replaces only its own unedited work."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from drive_leo.errors import DriveLeoError
from drive_leo.storage.digests import content_digest, digest_of
from drive_leo.storage.files import (
    StrPath,
    aside,
    check_version,
    check_written,
    read_json,
    remove,
    write_json,
    writing_to,
)

RECEIPT_VERSION = 1
_RECEIPT_SUFFIX = ".made-by.json"
_LONGEST_NAME = 200
_NAMED_AT_MOST = 4


def _hidden(path: Path, suffix: str) -> Path:
    name = path.name if len(os.fsencode(path.name)) <= _LONGEST_NAME else digest_of(path.name)
    return path.with_name(f".{name}{suffix}")


def receipt_path(path: Path) -> Path:
    """The hidden file that says which command wrote `path`, from what, and what it then held."""
    return _hidden(path, _RECEIPT_SUFFIX)


@contextmanager
def _made_folder(folder: Path) -> Iterator[None]:
    """What had to be made is removed again if nothing is left in it."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "a file has its name" if isinstance(error, FileExistsError) else error.strerror
        raise DriveLeoError(f"The folder {folder} cannot be made ({reason}); write somewhere else.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            for each in missing:
                each.rmdir()


@contextmanager
def locked(path: StrPath) -> Iterator[None]:
    """Refuse at once if another run is writing the file or folder `path`."""
    real = Path(os.path.realpath(path))
    lock = FileLock(_hidden(real, ".lock"))
    with _made_folder(real.parent):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise DriveLeoError(f"Another run is writing {path}; wait for it, or write elsewhere.") from None
        except OSError as error:
            raise DriveLeoError(f"{path} cannot be written ({error.strerror}); write elsewhere.") from None
        try:
            yield
        finally:
            with suppress(PermissionError):  # Windows removes no open file.
                Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()


def _content(path: Path) -> str | None:
    """None where replacing it would lose nothing."""
    empty = not any(path.iterdir()) if path.is_dir() else not path.exists() or not path.stat().st_size
    return None if empty else content_digest(path)


class Claim:
    """The outputs of one run of a command, in one folder. Made by `claim`."""

    def __init__(
        self, folder: Path, kind: str, inputs: Iterable[StrPath], overwrite: bool, held: ExitStack
    ) -> None:
        self.folder, self._kind, self._overwrite, self._held = folder, kind, overwrite, held
        # A model's name on a hub is an input too, and is no path.
        self._inputs = sorted({os.path.realpath(p) if os.path.exists(p) else os.fspath(p) for p in inputs})
        self._found: dict[Path, str | None] = {}
        self._staged: dict[Path, Path] = {}

    def path(self, name: StrPath) -> Path:
        """Where to write the file or folder `name`, which takes its place when the claim ends well."""
        self._take([self.folder / name])
        real = Path(os.path.realpath(self.folder / name))
        if real not in self._staged:
            # The lock is ours, so whatever has this name was left by a run that was killed.
            remove(staged := aside(real, digest_of(real.name)))
            self._held.callback(remove, staged)
            self._staged[real] = staged
        return self._staged[real]

    def _take_names(self, names: Sequence[str]) -> None:
        patterns = [name for name in names if "*" in name]
        matches = (path for pattern in patterns for path in sorted(self.folder.glob(pattern)))
        own = [path for path in matches if self._own_contents(Path(os.path.realpath(path))) is not None]
        self._take([*(self.folder / name for name in names if name not in patterns), *own])

    def _take(self, paths: Iterable[Path]) -> None:
        others: dict[str, list[str]] = {}
        for path in paths:
            if (real := Path(os.path.realpath(path))) in self._found:
                continue
            if real.exists() and not (real.is_file() or real.is_dir()):
                raise DriveLeoError(f"{path} is not an ordinary file; give the name of one to write.")
            if any(Path(each).is_relative_to(real) for each in self._inputs):
                raise DriveLeoError(f"{path} is both read and written; write somewhere else.")
            self._held.enter_context(locked(path))
            own = self._own_contents(real)
            if own is None and not self._overwrite and real.is_dir() and any(real.iterdir()):
                content: str | None = "unread"  # It is refused whatever it holds, which may be a whole disk.
            else:
                content = _content(real)
            self._found[real] = content
            if content is not None and content not in (own or ()) and not self._overwrite:
                others.setdefault(self._whose(real, own is not None), []).append(str(path))
        if others:
            said = " and ".join(f"{_listed(names)} ({reason})" for reason, names in others.items())
            raise DriveLeoError(f"This would replace {said}; write somewhere else, or add --overwrite.")

    def _sources(self, real: Path) -> dict[str, list[str]]:
        """Both ways, so that the output is still known after it has moved, with its inputs or without."""
        near = [os.path.relpath(each, real.parent) if os.path.isabs(each) else each for each in self._inputs]
        return {"inputs": self._inputs, "inputs_from_here": sorted(near)}

    def _own_contents(self, real: Path) -> list[str] | None:
        """What this command wrote there from these inputs, if it did."""
        receipt = _receipt(real)
        same = any(receipt.get(key) == value for key, value in self._sources(real).items())
        return list(receipt.get("contents", ())) if same and receipt.get("command") == self._kind else None

    def _whose(self, real: Path, own: bool) -> str:
        command = _receipt(real).get("command")
        if own:
            return f"edited since `{self._kind}` wrote it"
        if command == self._kind:
            return f"written by `{command}` from other inputs"
        return f"written by `{command}`" if command else "of unknown origin"

    def _finish(self) -> None:
        written = {real: staged for real, staged in self._staged.items() if staged.exists()}
        for real, content in self._found.items():
            if _content(real) != content:
                raise DriveLeoError(f"{real} changed while `{self._kind}` ran, and is kept; run it again.")
            if real.is_dir() and content and real in written and not written[real].is_dir():
                raise DriveLeoError(f"{real} is a folder; give the name of a file to write.")
        for real, staged in written.items():
            with writing_to(real):
                check_written(staged, real)
                if staged.is_file():
                    with staged.open("rb") as file:
                        os.fsync(file.fileno())
        for real, staged in written.items():
            # The receipt goes first and vouches for both, so that a kill leaves no file of unknown origin.
            before = [each for each in self._own_contents(real) or () if each == self._found[real]]
            receipt = {"version": RECEIPT_VERSION, "command": self._kind, **self._sources(real)}
            write_json(receipt_path(real), receipt | {"contents": [content_digest(staged), *before]})
        for real, staged in written.items():
            if real.is_dir() or (staged.is_dir() and real.exists()):
                # Renaming replaces only a file with a file, and deleting a large folder takes a while.
                remove(earlier := aside(real, digest_of([real.name])))
                self._held.callback(remove, real.replace(earlier))
            staged.replace(real)
        for real in self._found.keys() - written.keys():
            if not real.is_dir() or self._own_contents(real) is not None:
                remove(real)
                remove(receipt_path(real))


def _receipt(real: Path) -> dict[str, Any]:
    path = receipt_path(real)
    receipt = read_json(path) if path.is_file() else None
    if not isinstance(receipt, dict):
        return {}
    check_version(receipt.get("version"), RECEIPT_VERSION, path)
    return receipt


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_AT_MOST
    return ", ".join(names[:_NAMED_AT_MOST]) + f" and {more:,} more" * (more > 0)


@contextmanager
def claim(
    folder: StrPath,
    kind: str,
    *,
    names: Sequence[str] = (),
    inputs: Iterable[StrPath] = (),
    overwrite: bool = False,
) -> Iterator[Claim]:
    """Take outputs in `folder` for the command `kind`. All are replaced if the block ends well, or none is.

    Each of `names` is locked at once, and refused unless it is absent, empty, or this command's unedited
    work from the same `inputs`. A name with `*` takes just the matches that it wrote from those. Any other
    is checked when its path is asked for. What was taken and not written again is stale, and is deleted.
    """
    with writing_to(folder), ExitStack() as held:
        outputs = Claim(Path(folder), kind, inputs, overwrite, held)
        held.enter_context(_made_folder(outputs.folder))
        outputs._take_names(names)
        yield outputs
        outputs._finish()


@contextmanager
def claim_file(
    path: StrPath, kind: str, *, inputs: Iterable[StrPath] = (), overwrite: bool = False
) -> Iterator[Path]:
    """`claim`, for one file or one whole folder. Yields where to write it."""
    path = Path(os.path.abspath(path)) if Path(path).name in ("", "..") else Path(path)
    with claim(path.parent, kind, inputs=inputs, overwrite=overwrite) as outputs, writing_to(path):
        yield outputs.path(path.name)
