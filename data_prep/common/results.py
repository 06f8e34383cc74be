"""What every source shares at its end: the bad rows that were left out, and writing the scene files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify, track
from drive_leo.scenes import Scene, write_partial
from drive_leo.storage.files import StrPath, replacing, write_text

SKIPPED_FILE = "skipped.txt"
_SKIPS_SHOWN = 20


@dataclass(frozen=True)
class SceneFile:
    path: Path
    scenes: int
    questions: int


@dataclass(frozen=True)
class Prepared:
    """The files written, by name (`train`, `val`, `scenes`, ...), and why anything was left out."""

    files: dict[str, SceneFile]
    skipped: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Path:
        return self.files[name].path


class _Stop(DriveLeoError):
    """Bad input that has been named, and that outer guards let through."""


class BadInput:
    """Stops at a bad row or frame, or with `skip` notes it and goes on."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.skipped: list[str] = []

    def __call__(self, error: DriveLeoError, where: str | None = None) -> None:
        message = f"{where}: {error}" if where else str(error)
        if isinstance(error, _Stop):
            raise error
        if not self.skip:
            raise _Stop(f"{message} To leave it out, add --skip-bad.") from None
        self.skipped.append(message)

    @contextmanager
    def guard(self, where: str | None = None) -> Iterator[None]:
        try:
            yield
        except DriveLeoError as error:
            self(error, where)


def output_folder(out: StrPath) -> Path:
    if os.path.isfile(out):
        raise DriveLeoError(f"{out} is a file; --out takes a folder.")
    return Path(os.path.realpath(out))


def refuse_overwriting(target: Path, sources: Sequence[StrPath]) -> None:
    if any(os.path.realpath(source) == os.path.realpath(target) for source in sources):
        raise DriveLeoError(f"{target} is both read and written; give another --out.")


def write_splits(
    out: StrPath,
    splits: Mapping[str, Iterable[Scene]],
    sources: Sequence[StrPath],
    skipped: Sequence[str] | None,
) -> Prepared:
    """Write `<name>.jsonl` for each split that has scenes, all or none. `sources` are the files read.

    A split may make its scenes as they are written, and add to `skipped` meanwhile.
    """
    files, is_new = {}, not os.path.exists(out)
    try:
        with ExitStack() as stack:
            for name, scenes in splits.items():
                target = Path(out, f"{name}.jsonl")
                rest = (
                    track(scenes, f"Writing {target.name}", "scene")
                    if isinstance(scenes, Sized)
                    else iter(scenes)
                )
                if first := next(rest, None):
                    refuse_overwriting(target, sources)
                    partial = stack.enter_context(replacing(target))
                    files[name] = SceneFile(target, *write_partial(partial, target, chain([first], rest)))
    except DriveLeoError:
        if is_new:
            with suppress(OSError):
                os.rmdir(out)
        raise
    if not files:
        reason = f"All was left out, first: {skipped[0]}" if skipped else "Check that it is the right one."
        raise DriveLeoError(f"{sources[0]} gave no scenes. {reason}")
    if skipped is not None:
        list_skipped(out, skipped)
    return Prepared(files, tuple(skipped or ()))


def list_skipped(out: StrPath, skipped: Sequence[str]) -> None:
    listing = Path(out, SKIPPED_FILE)
    if not skipped:
        listing.unlink(missing_ok=True)
        return
    write_text(listing, "".join(f"{message}\n" for message in skipped))
    for message in skipped[:_SKIPS_SHOWN]:
        notify(f"Left out: {message}")
    notify(f"{len(skipped):,} left out in all, listed in {listing}.")
