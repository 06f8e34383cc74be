"""A run's folder: its record, its checkpoints, and whether a command may go on in it."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from drive_leo.checkpoints.devices import DTYPES
from drive_leo.checkpoints.manifest import MANIFEST_NAME
from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify
from drive_leo.spec import ModelSpec
from drive_leo.storage.files import StrPath, check_version, check_written, read_json, write_json
from drive_leo.storage.outputs import locked
from drive_leo.training.recipe import Recipe

RUN_FORMAT_VERSION = 2
RECORD_NAME = "run.json"
STATE_NAME = "trainer_state.json"
_RECORDED = ("recipe", "identity")


class RunFolder:
    """Only a whole checkpoint ever has a checkpoint's name, and only a finished run has a manifest."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.staging = self.path / ".saving"
        self.best = self.path / "best"
        self._earlier_best = self.path / ".earlier-best"
        self._reward_failed = self.path / ".reward-failed"

    @property
    def finished(self) -> bool:
        return (self.path / MANIFEST_NAME).is_file()

    def checkpoints(self) -> list[Path]:
        found = (
            path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)
        )
        whole = (path for path in found if (path / MANIFEST_NAME).is_file())
        return sorted(whole, key=step_of)

    def best_so_far(self) -> tuple[int, float] | None:
        """The step and the value of the model in `best`."""
        if not self.best.is_dir():
            return None
        state = read_json(self.best / STATE_NAME)
        return state["best_global_step"], state["best_metric"]

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuse to mix this run with whatever the folder holds. Keys left out are not compared."""
        if self.path.is_file():
            raise DriveLeoError(f"output={self.path} is a file; give a folder.")
        if not (self.path / RECORD_NAME).is_file():
            # A job script and its log may be there before the run is.
            others = (
                path for path in self.path.glob("[!.]*") if path.suffix not in (".sbatch", ".log", ".out")
            )
            if any(others):
                raise DriveLeoError(f"{self.path} holds files that are not a run's; give another output.")
            return
        record = self.record()
        if not (self.finished or self.checkpoints() or self.best.is_dir() or self._earlier_best.is_dir()):
            return
        before, now = record["identity"], json.loads(json.dumps(identity))
        changed = (key for key in now if before.get(key) != now[key] and key not in record["unknown"])
        changes = list(dict.fromkeys(_change(key, before.get(key), now[key]) for key in changed))
        if changes and self.finished:
            raise DriveLeoError(
                f"{self.path} holds a finished run, which is never overwritten ({'; '.join(changes)}); "
                "give another output."
            )
        if changes:
            raise DriveLeoError(
                f"{self.path} cannot be resumed, because {'; '.join(changes)}. "
                "Undo that, or give another output."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        with locked(self.path / RECORD_NAME):
            self.clear_staging()
            self._settle_best()
            try:
                yield
            finally:
                self.clear_staging()

    @contextmanager
    def rewarding(self) -> Iterator[None]:
        """A reward that has stopped the run may be mended, and the run goes on with it."""
        try:
            yield
        except DriveLeoError:
            self._reward_failed.touch()
            raise

    def record(self) -> dict[str, Any]:
        """In today's form. A setting that is newer than the run had its default.

        `unknown` names the keys of an identity that the record cannot vouch for.
        """
        path = self.path / RECORD_NAME
        record = read_json(path)
        if not (isinstance(record, dict) and all(isinstance(record.get(key), dict) for key in _RECORDED)):
            raise DriveLeoError(f"{path} is not the record of a training run; give another output.")
        check_version(record.get("version"), RUN_FORMAT_VERSION, path)
        recipe, model = (each.model_construct().model_dump(mode="json") for each in (Recipe, ModelSpec))
        identity = recipe | {f"model.{key}": value for key, value in model.items()}
        # Version 1 knew frames by their names and sizes alone.
        unknown = ["data_frames", "validation_frames"] * (record["version"] == 1)
        return record | {
            "recipe": recipe | record["recipe"],
            "identity": identity | record["identity"],
            "unknown": unknown + ["functions"] * self._reward_failed.exists(),
        }

    def write_record(self, record: Mapping[str, Any]) -> None:
        write_json(self.path / RECORD_NAME, {"version": RUN_FORMAT_VERSION, **record})
        if self._reward_failed.exists():
            notify("note: a reward stopped this run, so it goes on with the rewards' files as they now are.")
            self._reward_failed.unlink()

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def commit_checkpoint(self, step: int, keep: int) -> None:
        self._flush()
        target = self.path / f"checkpoint-{step}"
        if target in self.checkpoints():
            shutil.rmtree(target)
        _set_aside(target)
        self.staging.rename(target)
        for old in self.checkpoints()[:-keep]:
            old.rename(self.staging)
            self.clear_staging()

    def commit_best(self) -> None:
        self._flush()
        if self.best.is_dir():
            self.best.rename(self._earlier_best)
        self.staging.rename(self.best)
        self._settle_best()

    def _settle_best(self) -> None:
        """A folder cannot be swapped in one step, so a kill may have come between the two."""
        if self._earlier_best.is_dir():
            self._earlier_best.rename(self.staging if self.best.is_dir() else self.best)
            self.clear_staging()

    def commit_model(self) -> None:
        self._flush()
        for path in sorted(self.staging.iterdir(), key=lambda path: path.name == MANIFEST_NAME):
            _set_aside(self.path / path.name)
            path.rename(self.path / path.name)
        self.staging.rmdir()

    def _flush(self) -> None:
        """A rename must not reach the disk before the bytes that it vouches for."""
        check_written(self.staging, self.staging)
        for path in self.staging.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())


def _set_aside(path: Path) -> None:
    """Something that was put in a run's folder under one of the run's own names is kept."""
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.kept{number or ''}") for number in count())
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        notify(f"note: the run writes {path}, so what was there is now {kept.name}.")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _change(key: str, before: Any, now: Any) -> str:
    if key in ("data", "data_frames"):
        return "the data changed (its scenes, frames or weights)"
    if key in ("model", "start_weights"):
        return "the weights of the starting model changed"
    if key in ("validation", "validation_frames"):
        return "the validation file, on which the best is chosen, changed"
    if key == "precision":
        names = {str(dtype): name for name, dtype in DTYPES.items()}
        return f"dtype changed from {names.get(before, before)} to {names[now]}"
    if key == "functions":
        return "the Python file of a reward or of keep_best changed"
    if key == "deepspeed":
        return "the deepspeed settings changed"
    return f"{'the number of ranks (--nproc)' if key == 'ranks' else key} changed from {before!r} to {now!r}"
