"""The validation file beyond its loss: whether it is apart from the data, and its answers' score."""

import gc
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from drive_leo.checkpoints.devices import dtype_name
from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.data_prep.common.overlap import frame_identities
from drive_leo.errors import DriveLeoError, alike, did_you_mean
from drive_leo.evaluation.answers.references import scene_references
from drive_leo.evaluation.marking import score_answers
from drive_leo.evaluation.metrics.registry import METRICS, find_metric
from drive_leo.inference.interface import Decoding, Engine, Exchange, Query, overlapped
from drive_leo.inference.loading import load_engine
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.predictions import Key, key_of
from drive_leo.progress import notify
from drive_leo.prompts.processor import Processor
from drive_leo.scenes import Scene
from drive_leo.training.job import TrainingJob
from drive_leo.training.objectives.rewards import reward_metrics
from drive_leo.training.planning.dealing import naming
from drive_leo.training.recipe import LOSS
from drive_leo.training.zero import loading_whole


def _sizes(scene: Scene) -> set[int]:
    return {os.path.getsize(frame.path) for frame in scene.frames if os.path.isfile(frame.path)}


def note_shared_frames(job: TrainingJob) -> int:
    """Say if validation scenes share a frame, or a copy of one, with the data. Returns how many do."""
    if not job.validation_scenes:
        return 0
    # A copy has its original's size, so nearly all of the data need not be opened.
    sizes = set().union(*map(_sizes, job.validation_scenes))
    suspects = [scene for scene in job.scenes if sizes & _sizes(scene)]
    identities = frame_identities([*suspects, *job.validation_scenes])
    trained = {identities[frame.path] for scene in suspects for frame in scene.frames}
    shared = [
        s for s in job.validation_scenes if any(identities[frame.path] in trained for frame in s.frames)
    ]
    if shared:
        notify(
            f"note: validation={job.recipe.validation} shares frames with the data, in {len(shared):,} of "
            f"its {len(job.validation_scenes):,} scenes (such as {shared[0].id!r}), so it flatters the "
            "model; keep them apart, as `drive-leo split` does."
        )
    return len(shared)


def check_metric(job: TrainingJob) -> None:
    """Score an answer now, so that a metric or judge that cannot be had costs no training."""
    recipe = job.recipe
    if recipe.metric and recipe.metric not in METRICS and alike(recipe.metric, [LOSS, *METRICS]) == LOSS:
        raise DriveLeoError(f"keep_best={recipe.metric} is not a metric{did_you_mean(recipe.metric, [LOSS])}")
    metrics = [*reward_metrics(recipe).values(), *map(find_metric, filter(None, [recipe.metric]))]
    if recipe.judge and not any(metric.judged for metric in metrics):
        raise DriveLeoError(f"{metrics[0].name} uses no judge; remove judge.")
    if recipe.metric:
        items = scene_references(job.validation_scenes)[: 1 if metrics[-1].judged else None]
        validation_score(job, {item.key: item.answers[0] for item in items if item.answers}, "cpu")


def validation_score(job: TrainingJob, answers: Mapping[Key, str], device: str) -> float:
    """What `score` would give for the metric of `keep_best`."""
    recipe, items = job.recipe, [each for each in scene_references(job.validation_scenes) if each.answers]
    try:
        return score_answers(find_metric(str(recipe.metric)), items, answers, recipe.judge, device)
    except DriveLeoError as error:
        raise DriveLeoError(
            f"{recipe.validation} cannot be scored by keep_best={recipe.metric}: {error}"
        ) from None


def answer_scenes(
    loaded: LoadedModel, saved: Path | None, scenes: Sequence[Scene], device: torch.device, dtype: torch.dtype
) -> dict[Key, str]:
    """What `predict` would answer, from the model in training or from a folder that it was just saved in."""
    engine: Engine
    if saved:
        with loading_whole():
            engine = load_engine(saved, device=str(device), dtype=dtype_name(dtype), warn_untrained=False)
    else:
        engine = SceneEngine(loaded, "the model in training")
    by_scene = list(overlapped(engine, partial(_answer_scene, engine, loaded.processor), scenes))
    del engine
    gc.collect()  # Its caches must be gone before the next step.
    return {key: answer for answers in by_scene for key, answer in answers.items()}


def _answer_scene(engine: Engine, processor: Processor, scene: Scene) -> dict[Key, str]:
    """A follow-up comes after the model's own answers, so questions are asked a generation at a time."""
    turns: dict[str | None, tuple[Exchange, ...]] = {None: ()}
    written = {}
    with naming(scene):
        encoded, anchor = engine.encode(scene), processor.plan(scene).anchor
        while wave := [each for each in scene.questions if each.id not in turns and each.parent in turns]:
            queries = [Query(each.question, turns[each.parent]) for each in wave]
            answers = engine.answer(encoded, queries, Decoding(seed=processor.spec.seed))
            for question, answer in zip(wave, answers, strict=True):
                turns[question.id] = (*turns[question.parent], (question.question, answer.text))
                written[key_of(scene.id, question.id)] = processor.in_pixels(anchor, answer.written)
    return written
