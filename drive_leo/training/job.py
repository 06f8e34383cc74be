"""A recipe with its data read and its model resolved: all that can be checked before weights load."""

import gc
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from drive_leo.checkpoints.devices import DTYPES
from drive_leo.checkpoints.faults import FAULTS
from drive_leo.checkpoints.loading import ModelSource, resolve_model
from drive_leo.checkpoints.manifest import read_manifest
from drive_leo.errors import DriveLeoError
from drive_leo.progress import track
from drive_leo.scenes import Scene, fingerprint, read_scenes, shown_digest
from drive_leo.storage.digests import digest_of
from drive_leo.training.planning.plan import StepPlan, learnt
from drive_leo.training.recipe import Recipe
from drive_leo.training.run_folder import RECORD_NAME, RunFolder
from drive_leo.training.zero import deepspeed_config

_FREE_TO_CHANGE = {"output", "logging_steps", "eval_steps", "save_steps", "keep_checkpoints", "report_to"}
_KNOWN_BY_CONTENT = {"model", "model_settings", "data", "validation", "deepspeed", "dtype"}
_READERS = 8


@dataclass(frozen=True)
class TrainingJob:
    """`identity` is everything that decides the losses, as flat JSON: a run resumes only if it is equal."""

    recipe: Recipe
    ranks: int
    source: ModelSource
    scenes: list[Scene]
    plan: StepPlan
    validation_scenes: list[Scene]
    validation_plan: StepPlan | None
    deepspeed: dict[str, Any] | None
    identity: dict[str, Any]
    rank: int = 0

    @property
    def shards_weights(self) -> bool:
        return self.deepspeed is not None and self.deepspeed["zero_optimization"]["stage"] == 3

    @property
    def offloads_optimizer(self) -> bool:
        zero = self.deepspeed["zero_optimization"] if self.deepspeed else {}
        return bool(zero.get("offload_optimizer", {}).get("device", "none") != "none")

    def checked_folder(self) -> RunFolder:
        """The output, unless it holds what this job may not go on from."""
        folder = RunFolder(self.recipe.output)
        folder.check(self.identity)
        for checkpoint in () if folder.finished else folder.checkpoints()[-1:]:
            # A starting model's own faults stay with it, so they are the same before and after.
            inherited = self.source.manifest.faults if self.source.manifest else ()
            if faults := [FAULTS[key] for key in read_manifest(checkpoint).faults if key not in inherited]:
                raise DriveLeoError(
                    f"{folder.path} cannot be resumed, because it was begun with a fault of an earlier "
                    f"release: {', and '.join(faults)}. Train it again, in another output."
                )
        return folder


@contextmanager
def uncollected() -> Iterator[None]:
    """Scenes and steps are millions of objects with no cycles, which the collector would walk many times."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _questioned(path: str) -> list[Scene]:
    scenes = [scene for scene in read_scenes(path) if learnt(scene)]
    if not scenes:
        raise DriveLeoError(f"{path} holds no questions; give a scene file with questions and answers.")
    return scenes


def _shown(scenes: Iterable[Scene]) -> str:
    """A picture may be replaced by another of its name and size."""
    listed = list(scenes)
    pool = ThreadPoolExecutor(_READERS)
    try:
        return digest_of(list(track(pool.map(shown_digest, listed), "Reading frames", "scene", len(listed))))
    finally:
        pool.shutdown(cancel_futures=True)


@uncollected()
def prepare_job(recipe: Recipe, ranks: int = 1, *, to_plan: bool = False) -> TrainingJob:
    """A job that is only `to_plan` reads its frames just if there is a run to compare them with."""
    source = resolve_model(recipe.model, {"seed": recipe.seed} | recipe.model_settings)
    if begun := RunFolder(recipe.output).checkpoints():
        # The hub's base may have moved on since.
        revisions = read_manifest(begun[-1]).spec.revisions | source.spec.revisions
        source = replace(source, spec=source.spec.model_copy(update={"revisions": revisions}))
    deepspeed = deepspeed_config(recipe.deepspeed, recipe.max_grad_norm)
    sources = [(_questioned(data.path), data.weight) for data in recipe.data]
    held_out = _questioned(recipe.validation) if recipe.validation else []
    once = {"epochs": 1, "max_steps": None, "turns": "independent", "questions_per_sequence": None}
    model = source.spec.model_dump(mode="json", exclude={"feature_cache", "revisions"})
    identity = {
        **recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE | _KNOWN_BY_CONTENT),
        **{f"model.{key}": value for key, value in model.items()},
        "model": source.manifest and source.manifest.weights,
        "data": [{"fingerprint": fingerprint(scenes), "weight": weight} for scenes, weight in sources],
        "deepspeed": deepspeed,
        "ranks": ranks,
    }
    if recipe.dtype != "auto":  # Or else the machine that trains will say.
        identity["precision"] = str(DTYPES[recipe.dtype])
    if recipe.keep_best:
        identity["validation"] = fingerprint(held_out)
    if not to_plan or RunFolder(recipe.output).path.joinpath(RECORD_NAME).exists():
        identity["data_frames"] = _shown(scene for scenes, _ in sources for scene in scenes)
        if recipe.keep_best:
            identity["validation_frames"] = _shown(held_out)
    job = TrainingJob(
        recipe,
        ranks,
        source,
        [scene for scenes, _ in sources for scene in scenes],
        StepPlan(sources, recipe),
        held_out,
        StepPlan([(held_out, 1.0)], recipe.model_copy(update=once)) if held_out else None,
        deepspeed,
        identity,
    )
    if source.spec.feature_cache and job.shards_weights:
        raise DriveLeoError(
            "Under ZeRO-3 every rank must run the encoders, so none may skip them; "
            "clear model.feature_cache, or use deepspeed=zero2."
        )
    return job
