"""An estimate, by counting operations, of how long a run takes."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from drive_leo.model.base import SceneModel
from drive_leo.training.job import TrainingJob
from drive_leo.training.planning.memory import (
    attention_width,
    count_parameters,
    depth_and_width,
    stateful_layers,
)
from drive_leo.training.planning.survey import Pictures, Workload

GPU_TFLOPS = 400.0
"""About 40% of an H100's peak in bf16."""
_SHARE_OF_PRODUCTS = 0.6
"""How much of a large product's rate a training step keeps up on a CPU."""
_SIDE = 768


def local_tflops(device: str) -> float:
    """What this machine sustains in fp32, from the best of a few products."""
    matrix = torch.ones(
        _SIDE, _SIDE, device=device if device == "mps" and torch.mps.is_available() else "cpu"
    )
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return _SHARE_OF_PRODUCTS * 2 * _SIDE**3 / min(seconds) / 1e12


def operations(model: SceneModel, checkpointing: bool, work: Workload, more_passes: int = 0) -> float:
    """Two for each weight and token in each pass, and attention's own. `more_passes` only go forward."""

    def passes(part: nn.Module) -> float:
        """Forward, again if checkpointed, back to the inputs, and back to whichever weights learn."""
        every, trained = count_parameters(part)
        return 2 + checkpointing + more_passes + trained / every

    language: Any = model.language_model
    text, layers = language.config, language.model.layers
    attention = 4 * work.attended * (text.num_hidden_layers - stateful_layers(text)) * attention_width(text)
    total = 2 * count_parameters(layers)[0] * work.tokens * passes(layers) + attention * (
        3 + checkpointing + more_passes
    )
    total += 2 * (3 + more_passes) * work.answer_tokens * text.vocab_size * text.hidden_size
    for encoder in model.encoders:
        depth, width = depth_and_width(encoder.backbone.config)
        patches = Pictures(work.pictures, work.picture_area).tiles_for(encoder) * encoder.patches**2
        a_patch = 2 * count_parameters(encoder)[0] + 4 * patches / max(work.pictures, 1) * depth * width
        total += patches * a_patch * (1 if encoder.frozen else passes(encoder))
    return float(total)


def training_hours(
    model: SceneModel, job: TrainingJob, work: Workload, distinct: Pictures, tflops: float
) -> float:
    """At the pace of each step's busiest rank, with no time for saving or validating."""
    if job.source.spec.feature_cache and all(each.frozen for each in model.encoders):
        work = replace(
            work,
            pictures=min(work.pictures, distinct.number),
            picture_area=min(work.picture_area, distinct.area),
        )
    busiest = work.busiest_rank_tokens / work.all_ranks_tokens
    drawing_and_reference = (job.recipe.method == "grpo") + bool(job.recipe.kl)
    return (
        busiest
        * operations(model, job.recipe.gradient_checkpointing, work, drawing_and_reference)
        / (tflops * 1e12)
        / 3600
    )


def format_hours(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{hours * 60:.1f} minutes"
