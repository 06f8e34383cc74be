"""Answer every question in a scene file, into LingoQA's CSV, and go on where an earlier run stopped."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from drive_leo import predictions as files
from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine
from drive_leo.launch.crew import Crew
from drive_leo.predictions import Prediction, key_of
from drive_leo.progress import counted, notify
from drive_leo.scenes import Scene, fingerprint, read_scenes
from drive_leo.spec import DEFAULT_MODEL, Settings, validated
from drive_leo.storage.files import StrPath
from drive_leo.storage.outputs import claim_file, locked
from drive_leo.workflows.engines import AnyModel, on_engines
from drive_leo.workflows.predict.recording import Recorder
from drive_leo.workflows.predict.resuming import Earlier, is_earlier_table
from drive_leo.workflows.predict.tasks import CONTROLS, Method, input_digests, scene_task, shown_scenes


@typed_call
def predict(
    scenes: StrPath,
    model: AnyModel = DEFAULT_MODEL,
    out: StrPath = "predictions.csv",
    *,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
    control: str | None = None,
    visual_contribution: bool = False,
    latin_square: bool = False,
    table: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    unanswered_only: bool = False,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> list[Prediction]:
    """Write the answers to `out`, with a record of the run beside it, and return them in the scenes' order.

    `model` is what `load` takes, with `device`, `dtype` and `settings`, or what it returns.
    `overwrite` replaces what would be refused, and keeps the answers that still stand.
    `unanswered_only` passes over questions that have a reference, which is then their follow-ups' history.
    With `nnodes`, call it on each machine, with torchrun's flags as `train` takes them. One machine writes
    the answers and returns them, and the others return none.
    """
    check_arguments(scenes, Path(out), table, control)
    method = Method(control, visual_contribution, latin_square, skip_bad, unanswered_only)
    run = _Run(scenes, Path(out), table, overwrite, method, dict(settings or {}), dtype)
    ranks: dict[str, Any] = {"nproc": nproc, "nnodes": nnodes, "torchrun": torchrun}
    return on_engines(run.lead, model, device=device, dtype=dtype, settings=settings, **ranks) or []


def check_arguments(scenes: StrPath, out: Path, table: StrPath | None, control: str | None) -> None:
    if control not in (None, *CONTROLS):
        raise DriveLeoError(f"There is no control named {control!r}; choose from {', '.join(CONTROLS)}.")
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise DriveLeoError(f"--out {out} is not the name of a CSV file; give one that ends in .csv.")
    if Path(scenes).resolve() in (
        path(out).resolve() for path in (Path, files.details_path, files.record_path)
    ):
        raise DriveLeoError(f"--out {out} would overwrite the scenes; give another name.")
    twin = out.with_suffix(out.suffix.swapcase())
    if twin.exists() and not out.exists():
        raise DriveLeoError(f"--out {out} would share its record with {twin}; give another name.")
    if table is None:
        return
    if Path(table).is_dir() or Path(table).suffix.lower() not in (".csv", ".tsv"):
        raise DriveLeoError(f"--table {table} must name a .csv or .tsv file; spreadsheets open both.")
    if Path(table).resolve() in (out.resolve(), Path(scenes).resolve()):
        raise DriveLeoError(f"--table {table} would overwrite the predictions or scenes; give another name.")


@dataclass(frozen=True)
class _Run:
    """The part of a run that one process does: checking it, sharing out its scenes and writing its files."""

    scenes: StrPath
    out: Path
    table: StrPath | None
    overwrite: bool
    method: Method
    settings: dict[str, Any]
    dtype: str

    def lead(self, crew: Crew[Engine]) -> list[Prediction]:
        asked = [scene for scene in read_scenes(self.scenes) if self.method.wanted(scene)]
        if not asked:
            which = " without an answer" * self.method.unanswered_only
            raise DriveLeoError(
                f"{self.scenes} holds no questions{which}; prepare it again with --questions TABLE."
            )
        if "system_prompt" in self.settings and (own := sum(scene.system is not None for scene in asked)):
            notify(f"note: --system-prompt does not replace the one that {counted(own, 'scene')} came with.")
        with locked(self.out), self._claimed_table(asked) as table:
            answers = self._answers(asked, crew)
            if table:
                files.write_table(table, asked, answers)
        return answers

    def _claimed_table(self, asked: Sequence[Scene]) -> AbstractContextManager[Path | None]:
        if self.table is None:
            return nullcontext()
        overwrite = self.overwrite or is_earlier_table(Path(self.table), self.out, asked)
        return claim_file(self.table, "predict", inputs=[self.out.resolve()], overwrite=overwrite)

    def _answers(self, asked: Sequence[Scene], crew: Crew[Engine]) -> list[Prediction]:
        keys = [key_of(scene.id, question.id) for scene in asked for question in self.method.wanted(scene)]
        record = self._new_record(asked, len(keys))
        shown = shown_scenes(asked, self.method.control, record["method"].get("shuffle_seed", 0))
        earlier = Earlier(self.out, self.overwrite)
        earlier.check_questions(record, shown, self.method, self.dtype)

        engine = crew.worker
        if engine.remote and self.method.visual_contribution:
            raise DriveLeoError("An endpoint gives no odds of a set answer; leave out --visual-contribution.")
        model = record["model"] = json.loads(json.dumps(engine.describe()))
        if earlier.record and engine.seed is None:
            model["decoding"]["seed"] = earlier.record["model"]["decoding"]["seed"]
        method = replace(self.method, seed=model["decoding"]["seed"])
        earlier.check_model(model, engine, shown, method)

        done, before = earlier.rows, earlier.record
        if before:
            notify(f"Resuming {self.out}: {len(done):,} of {counted(len(keys), 'question')} answered.")
        tasks = [task for scene in shown if (task := scene_task(scene, done, method)).left]
        if tasks or not (before and before["complete"] and earlier.whole):
            spent = before or {"seconds": 0.0, "peak_memory": {}, "tiles": {}}
            record |= {name: spent[name] for name in ("seconds", "peak_memory", "tiles")}
            maker = before if before and not tasks else {"nproc": crew.size, "versions": files.versions()}
            record |= {name: maker[name] for name in ("nproc", "versions")}
            record |= {"complete": False, "skipped": []}
            # The long lists go last, so that a person who opens the record finds the rest.
            record["questions"] = record.pop("questions")
            record["inputs"] = earlier.inputs if before else input_digests(shown, method, model)
            recorder = Recorder(self.out, record, done, self.settings.get("feature_cache"))
            recorder.answer(crew, method, tasks, len(asked))
            recorder.finish(keys)
        return [done[key] for key in keys if key in done]

    def _new_record(self, scenes: Sequence[Scene], questions: int) -> dict[str, Any]:
        how = {
            name: getattr(self.method, name) for name in ("control", "visual_contribution", "latin_square")
        }
        if self.method.control == "shuffled":
            how["shuffle_seed"] = validated(Settings, {"seed": self.settings.get("seed", 0)}, "settings").seed
        if self.method.unanswered_only:
            how["unanswered_only"] = True
        return {
            "scenes": {
                "path": os.path.abspath(self.scenes),
                "fingerprint": fingerprint(scenes),
                "scenes": len(scenes),
                "questions": questions,
            },
            "method": how,
            "questions": files.question_digests(scenes),
        }
