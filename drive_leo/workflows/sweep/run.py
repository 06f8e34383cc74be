"""Train and evaluate every setting of a sweep, going on from wherever an earlier try stopped."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from drive_leo.arguments import typed_call
from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.loading import resolve_model
from drive_leo.data_prep.common.overlap import frame_identities
from drive_leo.data_prep.split import split_scenes
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.reference_files import read_references
from drive_leo.evaluation.benchmarks.lingoqa import JUDGE
from drive_leo.evaluation.metrics.metric import Marker
from drive_leo.evaluation.metrics.registry import PROBES, chosen_metrics
from drive_leo.evaluation.scoring import Scoring
from drive_leo.launch.signals import interrupting
from drive_leo.predictions import Prediction
from drive_leo.progress import counted, notify
from drive_leo.scenes import Scene, fingerprint, read_scenes, write_scenes
from drive_leo.storage.files import StrPath, check_version, read_json, write_json
from drive_leo.storage.outputs import claim, receipt_path
from drive_leo.training.launch import run_recipe
from drive_leo.training.parts import unfreeze
from drive_leo.training.recipe import Overrides
from drive_leo.training.run_folder import RunFolder
from drive_leo.workflows.predict import predict
from drive_leo.workflows.sweep.file import Run, Setting, Sweep, expand, load_sweep
from drive_leo.workflows.sweep.table import (
    BENCHMARK,
    HELD_OUT,
    SWEEP_FORMAT_VERSION,
    TABLES,
    summarise,
    write_tables,
)


@typed_call
def sweep(
    file: StrPath, overrides: Overrides = (), *, nproc: int = 1, overwrite: bool = False
) -> dict[str, Any]:
    """Run a shipped sweep or a YAML file, and return what its folder's `sweep.json` holds."""
    plan = load_sweep(file, overrides)
    out = Path(plan.output)
    replaces = overwrite or _is_older_table(out / TABLES[0], plan)
    with interrupting(), claim(out, "sweep", names=TABLES, inputs=[file], overwrite=replaces) as outputs:
        result = _run(plan, out, nproc, overwrite)
        write_tables(outputs, result)
    return result


def _is_older_table(path: Path, plan: Sweep) -> bool:
    """Whether it is this sweep's own, from before outputs had receipts."""
    table = read_json(path) if path.is_file() and not receipt_path(path).exists() else None
    return isinstance(table, dict) and table.get("sweep") == plan.model_dump(mode="json")


def _run(plan: Sweep, out: Path, nproc: int, overwrite: bool) -> dict[str, Any]:
    to_split = isinstance(plan.held_out, float)
    data = out / "split" / "train.jsonl" if to_split else Path(plan.data)
    parts = {HELD_OUT: out / "split" / "val.jsonl" if to_split else Path(str(plan.held_out))}
    if plan.benchmark:
        parts[BENCHMARK] = Path(plan.benchmark)

    # All that could stop the sweep is found before its hours of training.
    settings = expand(plan, data)
    scenes = read_scenes(plan.data)
    _check_apart(plan, scenes)
    for setting in settings:
        _check_model(setting)
    if isinstance(plan.held_out, float):
        _hold_out(plan.data, scenes, plan.held_out, data.parent, overwrite)
    del scenes
    device = settings[0].runs[0].stages[-1].device
    scoring = _checked_scoring(plan, list(parts.values()), device)

    runs = [(setting, run) for setting in settings for run in setting.runs]
    for number, (setting, run) in enumerate(runs, 1):
        notify(f"Run {number} of {len(runs)}: {setting.name}, seed {run.stages[-1].seed}")
        _train_and_predict(run, parts, nproc, overwrite)
    # The judge is loaded anew, so that it takes no memory from the training.
    return summarise(plan, settings, parts, scoring.ready())


def _check_apart(plan: Sweep, data: Sequence[Scene]) -> None:
    """A setting that is chosen on the benchmark's frames, or on those it trained on, is flattered."""
    files = {"data": plan.data, "held_out": plan.held_out, "benchmark": plan.benchmark}
    scenes = {
        key: data if key == "data" else read_scenes(path)
        for key, path in files.items()
        if isinstance(path, str)
    }
    identities = frame_identities(scene for part in scenes.values() for scene in part)
    owners: dict[str, str] = {}
    for key, part in scenes.items():
        for scene in part:
            for frame in scene.frames:
                if (owner := owners.setdefault(identities[frame.path], key)) != key:
                    raise DriveLeoError(
                        f"Scene {scene.id!r} in {key}={files[key]} shares a frame with "
                        f"{owner}={files[owner]}; keep them apart, as `drive-leo split` does."
                    )


def _check_model(setting: Setting) -> None:
    stages = setting.runs[0].stages
    try:
        config = resolve_model(stages[0].model, stages[0].model_settings).config()
        for recipe in stages:
            unfreeze(skeleton(config), recipe)
    except DriveLeoError as error:
        raise DriveLeoError(f"In the setting {setting.name!r}: {error}") from None


def _hold_out(data: str, scenes: Sequence[Scene], share: float, folder: Path, overwrite: bool) -> None:
    """Split once. Runs that are already trained must keep the clips that they were trained on."""
    record = {"version": SWEEP_FORMAT_VERSION, "data": fingerprint(scenes), "held_out": share}
    path = folder / "split.json"
    if path.is_file() and (folder.parent / "runs").exists():
        earlier = read_json(path)
        check_version(earlier.get("version"), SWEEP_FORMAT_VERSION, path)
        if changed := [key for key in ("data", "held_out") if earlier[key] != record[key]]:
            raise DriveLeoError(
                f"{folder.parent} cannot be resumed, because {changed[0]} changed. "
                "Undo that, or give another output."
            )
        # The frames may have moved with their scene file, and the parts must follow them.
        by_id = {scene.id: scene for scene in scenes}
        for part in (folder / "train.jsonl", folder / "val.jsonl"):
            stored = read_scenes(part)
            if (current := [by_id[scene.id] for scene in stored]) != stored:
                write_scenes(part, current)
        return
    files = split_scenes(data, folder, val=share, overwrite=overwrite).files
    held_out = counted(files["val"].scenes, "scene")
    notify(f"Held out {held_out}, and kept {files['train'].scenes:,} for training.")
    write_json(path, record)


def _checked_scoring(plan: Sweep, parts: list[Path], device: str) -> Scoring:
    metric, *others = chosen_metrics(plan.metric)
    if others or metric.name in PROBES:
        raise DriveLeoError(f"metric={plan.metric} cannot rank settings; give one metric of the answers.")
    scoring = Scoring([metric], plan.judge, device, judge_prompt=plan.judge_prompt)
    if scoring.names_a_judge and not metric.judged:
        raise DriveLeoError(f"metric={metric.name} uses no judge; remove judge, or set metric={JUDGE}.")
    judge = scoring.ready().judge
    for part in parts:
        items = read_references(part).items
        # A judge is asked nothing, and any other metric is tried on the right answers.
        run = [None if metric.judged else Prediction(*item.key, item.answers[0]) for item in items]
        marker = Marker(items, [run], judge, device)
        if not marker.mark(metric):
            reason = marker.unavailable[metric.name]
            raise DriveLeoError(f"{part} cannot be scored by metric={metric.name}: {reason}")
        judge = marker.judge or judge
    return scoring


def _train_and_predict(run: Run, parts: dict[str, Path], nproc: int, overwrite: bool) -> None:
    for recipe in run.stages:
        run_recipe(recipe, nproc)
        _release_memory()
    recipe = run.stages[-1]
    cache = {key: value for key, value in recipe.model_settings.items() if key == "feature_cache"}
    for name, scenes in parts.items():
        predict(
            scenes,
            RunFolder(recipe.output).best if recipe.keep_best else recipe.output,
            run.folder / f"{name}.csv",
            device=recipe.device,
            dtype=recipe.dtype,
            settings=cache,
            nproc=nproc,
            overwrite=overwrite,
        )
        _release_memory()


def _release_memory() -> None:
    # A Trainer and its callbacks refer to each other, and so outlive their run.
    gc.collect()
    torch.cuda.empty_cache()
