"""Taking up a predictions file where it stopped, as far as all that decided its answers is the same."""

import csv
import hashlib
import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drive_leo import predictions as files
from drive_leo.endpoint import spot_check
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine
from drive_leo.predictions import Key, Prediction
from drive_leo.progress import notify
from drive_leo.scenes import Scene
from drive_leo.storage.files import file_digest
from drive_leo.storage.outputs import receipt_path
from drive_leo.tables import clean_text
from drive_leo.workflows.predict.answering import answer_tasks
from drive_leo.workflows.predict.tasks import Method, input_digests, scene_task
from drive_leo.workflows.predict.upgrading import upgraded_record, upgraded_row

# Where a model lies and runs, and what it caches, do not make it another model.
_INCIDENTAL = frozenset({"model", "device", "endpoint", "feature_cache"})


class _Unusable(DriveLeoError):
    def __init__(self, reason: str, remedy: str = "start again") -> None:
        super().__init__(f"{reason}; give another --out, or add --overwrite to {remedy}.")
        self.reason = reason


@dataclass
class Earlier:
    """What still stands of an earlier run, which may be nothing.

    `inputs` are the scenes' digests today, and `whole` says that the files need no rewriting.
    """

    out: Path
    overwrite: bool
    record: dict[str, Any] | None = None
    rows: dict[Key, Prediction] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    whole: bool = True

    @contextmanager
    def _or_start_again(self) -> Iterator[None]:
        try:
            yield
        except _Unusable as error:
            if not self.overwrite:
                raise
            notify(f"Starting again, since {error.reason}.")
            self.record, self.rows = None, {}

    def check_questions(
        self, now: Mapping[str, Any], shown: Sequence[Scene], method: Method, dtype: str
    ) -> None:
        """All that can be checked before the model is loaded. What has no answer may be mended or removed."""
        with self._or_start_again():
            record, rows = _stored(self.out)
            if record is None or not rows:
                return
            # Taking rows out has them asked again, but an edited answer would pass for the model's.
            if _edited(self.out, record, rows) and (
                self.overwrite or len(rows) + len(record["skipped"]) == record["scenes"]["questions"]
            ):
                raise _Unusable(f"{self.out} was edited since `predict` wrote it")
            _refuse_changes(self.out, record["method"], now["method"])
            self.inputs = input_digests(shown, method, record["model"])
            now = {**now, "inputs": self.inputs}
            if record["version"] == 1:
                then, rows = record["scenes"]["path"], list(map(upgraded_row, rows))
                if (record := upgraded_record(record, now, shown, method, dtype)) is None:
                    raise _Unusable(f"{self.out} was begun on other scenes ({then}, as it was then)")
            self.record, self.rows = record, {row.key: row for row in rows}
            changes = list(_changed_scenes(record, now, self.rows))
            if changes and not self.overwrite:
                problem = f"{self.out} was begun on other scenes ({changes[0][1]})"
                raise _Unusable(problem, "answer what has changed")
            stale = {scene for scene, _ in changes}
            known = (row for row in rows if row.key[1] in record["questions"].get(row.key[0], ()))
            if len(self.rows) < len(rows) or len(list(known)) < len(rows):
                raise _Unusable(f"{self.out} has rows that predict did not write")
            self.rows = {key: row for key, row in self.rows.items() if key[0] not in stale}
            self.whole = not changes and record["version"] == files.RECORD_FORMAT_VERSION

    def check_model(
        self, model: Mapping[str, Any], engine: Engine, shown: Sequence[Scene], method: Method
    ) -> None:
        if self.record is None:
            return
        with self._or_start_again():
            check_same_model(self.out, self.record["model"], model)
            if engine.remote and not self._endpoint_is_the_same(engine, shown, method):
                raise _Unusable(f"{model['model']} no longer gives the answers that {self.out} holds")

    def _endpoint_is_the_same(self, engine: Engine, shown: Sequence[Scene], method: Method) -> bool:
        scenes = {clean_text(scene.id): scene for scene in shown}
        plainly, asked = replace(method, latin_square=False, skip_bad=False), []

        def ask_again(wanted: list[tuple[Key, str]]) -> list[Any]:
            tasks = []
            for scene, name in dict.fromkeys(key for key, _ in wanted):
                task = scene_task(scenes[scene], self.rows, method)
                others = {q.id: task.answered.get(q.id, "") for q in task.scene.questions}
                tasks.append(
                    replace(task, answered={k: v for k, v in others.items() if clean_text(k) != name})
                )
            outcomes = answer_tasks(plainly, engine, tasks)
            said = {row.key: row for outcome in outcomes for row in outcome.predictions}
            asked.append((wanted, [getattr(said[key], part) for key, part in wanted]))
            return asked[-1][1]

        # Two models may both say "No", and then only their odds tell them apart.
        stored = {
            (key, part): value
            for key, row in self.rows.items()
            for part in ("answer", "yes_probability")
            if (value := getattr(row, part))
        }
        if spot_check(stored, ask_again):
            return True
        # A server that samples without our seed says the same other thing twice by chance.
        wanted, first = asked[0]
        return bool(engine.settings.temperature) and any(ask_again(wanted) != first for _ in range(2))


def _stored(out: Path) -> tuple[dict[str, Any] | None, list[Prediction]]:
    there = [path for path in (out, files.details_path(out)) if path.exists() and path.stat().st_size]
    try:
        record = files.read_record(out)
    except files.ForeignRecord:
        raise _Unusable(f"{files.record_path(out)} is not the record of a prediction run") from None
    if there and record is None:
        raise _Unusable(f"{there[0]} exists, with no {files.record_path(out).name} to say what made it")
    return record, finished_rows(out) if out in there else []


def _edited(out: Path, record: Mapping[str, Any], rows: Sequence[Prediction]) -> bool:
    """Other line ends or quotes are no edit."""
    as_written = hashlib.sha256(files.format_rows(rows, header=True).encode()).hexdigest()
    return record.get("digest") not in (None, as_written, file_digest(out))


def finished_rows(out: Path) -> list[Prediction]:
    """The rows exactly as they were written, less a last one that an interruption tore."""
    text = out.read_bytes().decode("utf-8-sig", errors="replace")
    rows: list[list[str]] = []
    try:
        for row in filter(None, csv.reader(io.StringIO(text, newline=""), strict=True)):
            rows.append(list(map(files.unguarded, row)))
        if not text.endswith("\n"):
            del rows[-1:]
    except csv.Error as error:
        if "unexpected end of data" not in str(error):
            rows = []
    if not rows or tuple(rows[0]) != files.OFFICIAL_COLUMNS or any(len(row) != len(rows[0]) for row in rows):
        raise _Unusable(f"{out} is no longer as predict wrote it")
    return files.with_details(out, (Prediction(scene, name, answer) for name, scene, answer in rows[1:]))


def is_earlier_table(table: Path, out: Path, scenes: Sequence[Scene]) -> bool:
    """A table with no receipt is known by being, to the byte, what the stored answers make."""
    if receipt_path(table).exists() or not (table.is_file() and out.is_file()):
        return False
    with TemporaryDirectory() as folder, suppress(_Unusable):
        files.write_table(made := Path(folder, table.name), scenes, finished_rows(out))
        return file_digest(made) == file_digest(table)
    return False


def _changed_scenes(
    before: Mapping[str, Any], now: Mapping[str, Any], answered: Collection[Key]
) -> Iterator[tuple[str | None, str]]:
    """Each change, with the scene whose answers it makes stale."""
    old, new = (
        {
            (scene, name): digest
            for scene, asked in each["questions"].items()
            for name, digest in asked.items()
        }
        for each in (before, now)
    )
    for key in old | new:
        scene, name = key
        if key not in old:
            yield None, f"question {name!r} of scene {scene!r} is new"
        elif key not in answered:
            continue
        elif old[key] != new.get(key):
            change = "edited" if key in new else "gone"
            yield scene, f"question {name!r} of scene {scene!r} was answered, and is {change}"
        elif before["inputs"][scene] != now["inputs"][scene]:
            yield scene, f"scene {scene!r} was answered, and its frames, state or conversation have changed"


def _settings(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{inner}", setting) for inner, setting in _settings(value))
        elif name not in _INCIDENTAL:
            yield name, value


def _refuse_changes(out: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{name} was {before.get(name)!r:.60}, and is now {now.get(name)!r:.60}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]
    if changes:
        raise _Unusable(f"{out} was begun with other settings ({'; '.join(changes)})")


def check_same_model(out: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Compare two descriptions of a model."""
    old, new = dict(_settings(before)), dict(_settings(now))
    if "dtype" not in old or "dtype" not in new:
        old["dtype"] = new["dtype"] = None
    same_weights = old.pop("weights") == new.pop("weights")
    if same_weights or before["model"] == now["model"]:
        _refuse_changes(out, old, new)
    if not same_weights:
        raise _Unusable(f"{out} was begun with another model ({before['model']}, as it was then)")
