"""What every source shares: the bad rows that were left out, and writing the scene files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from drive_leo.errors import DriveLeoError, WriteError
from drive_leo.progress import notify, track
from drive_leo.scenes import Scene, write_partial
from drive_leo.storage.files import StrPath, writing_to
from drive_leo.storage.outputs import Claim, claim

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
    """Stops at a bad row or frame, or with `skip` notes it and goes on. None is for no --skip-bad at all."""

    def __init__(self, skip: bool | None = None) -> None:
        self.skip = skip
        self.skipped: list[str] = []

    def __call__(self, error: DriveLeoError, where: str | None = None) -> None:
        message = f"{where}: {error}" if where else str(error)
        if isinstance(error, _Stop | WriteError):
            raise error
        if not self.skip:
            raise _Stop(message + " To leave it out, add --skip-bad." * (self.skip is not None)) from None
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


def say_skipped(skipped: Sequence[str], listing: StrPath) -> None:
    for message in skipped[:_SKIPS_SHOWN]:
        notify(f"Left out: {message}")
    if skipped:
        notify(f"{len(skipped):,} left out in all, listed in {listing}.")


def stage_skipped(outputs: Claim, skipped: Sequence[str], name: str = SKIPPED_FILE) -> None:
    if skipped:
        lines = "".join(f"{message}\n" for message in skipped)
        outputs.path(name).write_text(lines, encoding="utf-8", errors="backslashreplace")


def stage_splits(outputs: Claim, splits: Mapping[str, Iterable[Scene]]) -> dict[str, SceneFile]:
    """`<name>.jsonl` for each split that has scenes."""
    files = {}
    for name, scenes in splits.items():
        target = outputs.folder / f"{name}.jsonl"
        rest = track(scenes, f"Writing {target.name}", "scene") if isinstance(scenes, Sized) else iter(scenes)
        if first := next(rest, None):
            with writing_to(target):
                counts = write_partial(outputs.path(target.name), target, chain([first], rest))
            files[name] = SceneFile(target, *counts)
    return files


def write_splits(
    command: str,
    out: StrPath,
    splits: Mapping[str, Iterable[Scene]],
    sources: Sequence[StrPath],
    bad: BadInput,
    overwrite: bool,
) -> Prepared:
    """Write all of the splits or none, in place of what `command` last made of the same `sources`.

    A split that is a generator runs only once its file is claimed, so a refusal comes before its work.
    """
    names = [*(f"{name}.jsonl" for name in splits), "*.jsonl", SKIPPED_FILE]
    with claim(out, command, names=names, inputs=sources, overwrite=overwrite) as outputs:
        if not (files := stage_splits(outputs, splits)):
            first = bad.skipped[:1]
            reason = f"All was left out, first: {first[0]}" if first else "Check that it is the right one."
            raise DriveLeoError(f"{sources[0]} gave no scenes. {reason}")
        stage_skipped(outputs, bad.skipped)
    say_skipped(bad.skipped, Path(out, SKIPPED_FILE))
    return Prepared(files, tuple(bad.skipped))
