"""Training in bf16 without losing small updates, this run's or an earlier stage's."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from drive_leo.checkpoints.lora import round_once
from drive_leo.training.job import TrainingJob


def _stored_in_fp32(folder: Path | None) -> Iterator[tuple[str, Tensor]]:
    for path in folder.glob("*.safetensors") if folder else ():
        with safe_open(path, "pt") as stored:
            names = (name for name in stored.keys() if stored.get_slice(name).get_dtype() == "F32")  # noqa: SIM118
            yield from ((name, stored.get_tensor(name)) for name in names)


def mix_precision(model: nn.Module, job: TrainingJob) -> int:
    """Leave frozen matrices in bf16, and trained weights in fp32 wherever bf16 would lose something.

    Returns how many frozen weights had to be rounded from an earlier run's values.
    """
    # A new adapter has moved each projection into a layer of its own, and is no earlier one's successor.
    named = model.named_parameters()
    parameters = {name.replace(".base_layer", ""): each for name, each in named if ".lora_" not in name}
    rounded = 0
    for name, value in _stored_in_fp32(job.source.folder):
        if name in parameters and parameters[name].requires_grad:
            parameters[name].data = value.clone()
        elif name in parameters:
            rounded += int((parameters[name] != value).sum())
    for parameter in model.parameters():
        exact = parameter.data
        if not parameter.requires_grad and exact.dtype == torch.float32 and exact.ndim > 1:
            parameter.data = exact.bfloat16()
            rounded += int((parameter != exact).sum())
        elif parameter.requires_grad and job.deepspeed is None:  # DeepSpeed keeps fp32 copies of its own.
            parameter.data = exact.float()
    for module in model.modules():
        if hasattr(module, "lora_A"):
            # PEFT would widen each input to its adapter's fp32, only for autocast to narrow it again.
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]
    if not job.shards_weights:  # ZeRO-3 gathers a layer's weights only when that layer is called.
        round_once(model)
    return rounded
