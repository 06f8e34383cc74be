"""Finding the settings that would bring a run within a GPU's memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.model.base import SceneModel
from drive_leo.training.job import TrainingJob
from drive_leo.training.parts import unfreeze
from drive_leo.training.planning.memory import gpu_bytes, value_bytes
from drive_leo.training.planning.survey import Workload
from drive_leo.training.zero import deepspeed_config

_DEEPSPEED = ("zero2", "zero3", "zero2-offload", "zero3-offload")
"""From the quickest to the leanest."""
_LEAST_TOKENS = 1024
_LORA = {"lora_rank": 16}


def ways_to_fit(
    model: SceneModel, job: TrainingJob, limit: float, measure: Callable[[TrainingJob], Workload]
) -> list[dict[str, Any]]:
    """The mildest change that fits, and the mildest with LoRA, each with the memory that it would take."""
    recipe = job.recipe

    def changed(settings: dict[str, Any]) -> TrainingJob:
        new = recipe.model_copy(update=settings)
        return replace(job, recipe=new, deepspeed=deepspeed_config(new.deepspeed, new.max_grad_norm))

    @cache
    def workload(tokens: int) -> Workload:
        return measure(changed({"micro_batch_tokens": tokens}))

    whole = job.source.spec.feature_cache or recipe.method == "grpo"
    halved = (recipe.micro_batch_tokens >> times for times in range(1, 5))
    choices: dict[str, list[Any]] = {
        "deepspeed": [name for name in _DEEPSPEED if not (whole and "3" in name)],
        "micro_batch_tokens": [tokens for tokens in halved if tokens >= _LEAST_TOKENS],
        "gradient_checkpointing": [True],
        "dtype": ["bf16"] * (value_bytes(recipe) > 2),
    }
    # The last choice varies first, so that what slows a run most is changed last.
    candidates = [
        {key: value for key, value in zip(choices, values, strict=True) if value != getattr(recipe, key)}
        for values in product(*([getattr(recipe, key), *others] for key, others in choices.items()))
    ]
    variants: list[tuple[dict[str, Any], SceneModel]] = [({}, model)]
    if "language" in recipe.train and not recipe.lora_rank:
        variants.append((_LORA, skeleton(model.config)))
        unfreeze(variants[-1][1], changed(_LORA).recipe)
    ways = []
    for lora, variant in variants:
        for settings in (lora | candidate for candidate in candidates):
            trial = changed(settings)
            memory = sum(gpu_bytes(variant, trial, workload(trial.recipe.micro_batch_tokens)).values())
            if memory <= limit:
                ways.append({"settings": settings, "gpu_memory": memory})
                break
    return ways
