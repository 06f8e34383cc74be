"""Estimates, by counting tensors, of what a run needs on each GPU in bf16 and on disk."""

from typing import Any

from drive_leo.model.base import SceneModel
from drive_leo.training.job import Job
from drive_leo.training.survey import Workload

CUDA_OVERHEAD = 1.5 * 2**30
"""The context, kernels' workspaces and the allocator's slack."""


def count_parameters(model: SceneModel) -> tuple[int, int]:
    """All, and those that are trained."""
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)


def gpu_bytes(model: SceneModel, job: Job, work: Workload) -> dict[str, int]:
    every, trained = count_parameters(model)
    if job.deepspeed is None:
        # Trained weights are fp32, with a bf16 copy under autocast.
        weights, gradients, optimizer = 2.0 * every + 4 * trained, 4.0 * trained, 8.0 * trained
    else:
        zero = job.deepspeed["zero_optimization"]

        def kept(from_stage: int, offload: str) -> float:
            if zero["stage"] < from_stage:
                return 1
            return 0 if zero.get(offload, {}).get("device", "none") != "none" else 1 / job.ranks

        buckets = 4 * min(trained, zero.get("reduce_bucket_size", 5e8))
        weights = 2 * every * kept(3, "offload_param")
        if zero["stage"] == 3:
            weights += 2 * min(every, zero.get("stage3_max_live_parameters", 1e9))
        gradients = 2 * trained * kept(2, "offload_optimizer") + buckets
        # An fp32 copy, Adam's two moments, and the gradient widened for the step.
        optimizer = 16 * trained * kept(1, "offload_optimizer")
    parts = {
        "weights": weights,
        "gradients": gradients,
        "optimizer": optimizer,
        "activations": activation_bytes(model, job.recipe.gradient_checkpointing, work),
        "overhead": CUDA_OVERHEAD,
    }
    return {name: int(size) for name, size in parts.items()}


def activation_bytes(model: SceneModel, checkpointing: bool, work: Workload) -> float:
    def kept_for_backward(tokens: int, layers: int, width: int, inner: int) -> float:
        layer = 2.0 * tokens * (12 * width + 4 * inner)
        return layers * 2 * tokens * width + 2 * layer if checkpointing else layers * layer

    text: Any = model.language_model.config
    language = kept_for_backward(
        work.most_tokens_at_once, text.num_hidden_layers, text.hidden_size, text.intermediate_size
    )
    language += 14 * work.most_labels_at_once * text.vocab_size
    passing = 0.0
    for encoder in model.encoders:
        config = encoder.backbone.config
        tokens, width = work.most_tiles_at_once * encoder.patches**2, getattr(config, "hidden_size", 1024)
        if encoder.frozen:
            passing = max(passing, 2.0 * tokens * 24 * width)
        else:
            language += kept_for_backward(tokens, getattr(config, "num_hidden_layers", 24), width, 4 * width)
    # A frozen encoder's activations are gone before the language model starts.
    return max(language, passing)


def checkpoint_bytes(model: SceneModel, job: Job, weight_bytes: int) -> int:
    """The loadable model, plus what resuming needs. `weight_bytes` is 2 on a GPU and 4 on a CPU."""
    every, trained = count_parameters(model)
    saved = every
    if job.recipe.lora_rank:
        saved = trained + sum(each.numel() for each in model.bridge.parameters() if not each.requires_grad)
    if job.deepspeed is None:
        return weight_bytes * (saved - trained) + 12 * trained
    return weight_bytes * (saved + every) + 12 * trained
