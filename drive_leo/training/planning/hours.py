"""An estimate, by counting operations, of how long a run takes."""

from typing import Any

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


def operations(model: SceneModel, checkpointing: bool, work: Workload) -> float:
    """Two for each weight and token in each pass, and attention's own."""

    def passes(part: nn.Module) -> float:
        """Forward, again if checkpointed, back to the inputs, and back to whichever weights learn."""
        every, trained = count_parameters(part)
        return 2 + checkpointing + trained / every

    language: Any = model.language_model
    text, layers = language.config, language.model.layers
    attention = 4 * work.attended * (text.num_hidden_layers - stateful_layers(text)) * attention_width(text)
    total = 2 * count_parameters(layers)[0] * work.tokens * passes(layers) + attention * (3 + checkpointing)
    total += 6 * work.answer_tokens * text.vocab_size * text.hidden_size
    for encoder in model.encoders:
        depth, width = depth_and_width(encoder.backbone.config)
        patches = Pictures(work.pictures, work.picture_area).tiles_for(encoder) * encoder.patches**2
        a_patch = 2 * count_parameters(encoder)[0] + 4 * patches / max(work.pictures, 1) * depth * width
        total += patches * a_patch * (1 if encoder.frozen else passes(encoder))
    return float(total)


def training_hours(model: SceneModel, job: TrainingJob, work: Workload, tflops: float) -> float:
    """At the pace of each step's busiest rank, with no time for saving or validating."""
    busiest = work.busiest_rank_tokens / work.all_ranks_tokens
    return busiest * operations(model, job.recipe.gradient_checkpointing, work) / (tflops * 1e12) / 3600


def format_hours(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{hours * 60:.1f} minutes"
