"""DeepSpeed's settings, and what working with its shards takes. DeepSpeed is imported only when used."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drive_leo.errors import DriveLeoError
from drive_leo.presets import shipped_folder
from drive_leo.storage.files import read_json

_FROM_THE_RECIPE = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def deepspeed_config(name: str | None, max_grad_norm: float) -> dict[str, Any] | None:
    """A shipped name's or a JSON file's settings. Batching, precision and the optimizer are the recipe's."""
    if name is None:
        return None
    shipped = {path.stem: path for path in sorted(shipped_folder("deepspeed").glob("*.json"))}
    path = shipped.get(name.lower().replace("_", "-"), Path(name))
    if not path.is_file():
        raise DriveLeoError(
            f"deepspeed={name} is not a JSON file or one of {', '.join(shipped)}; choose one."
        )
    config = read_json(path)
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (0, 1, 2, 3):
        raise DriveLeoError(f"{path} does not set zero_optimization.stage; set it to 1, 2 or 3.")
    clashes = [key for key in ("optimizer", "scheduler") if key in config]
    clashes += [key for key in _FROM_THE_RECIPE if config.get(key, "auto") != "auto"]
    clashes += ["gradient_clipping"] * (
        config.get("gradient_clipping", "auto") not in ("auto", max_grad_norm)
    )
    clashes += ["fp16"] * (config.get("fp16", {}).get("enabled") is True)
    if clashes:
        raise DriveLeoError(f"{path} sets {clashes[0]}, which the recipe decides; remove it from the file.")
    # transformers derives these from a single hidden size, which a model of several parts lacks.
    config["zero_optimization"] = {key: value for key, value in zero.items() if value != "auto"}
    automatic = dict.fromkeys((*_FROM_THE_RECIPE, "gradient_clipping"), "auto")
    return dict(config | automatic | {"bf16": {"enabled": "auto"}})


def require_deepspeed() -> None:
    if importlib.util.find_spec("deepspeed") is None:
        raise DriveLeoError(
            "DeepSpeed is not installed; run `pip install deepspeed` (Linux), or set deepspeed=none."
        )


def start_deepspeed(on_cpu: bool) -> None:
    import deepspeed

    if on_cpu:
        # It would otherwise spend minutes compiling a faster all-reduce.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def shard_weights(model: nn.Module, config: dict[str, Any], dtype: torch.dtype, device: torch.device) -> None:
    """Move the weights to the device one at a time, keeping only this rank's shard of each.

    DeepSpeed's engine would move the whole model there first, unless it finds it sharded.
    """
    import deepspeed

    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": config["zero_optimization"]}
    deepspeed.zero.Init(module=model, config_dict_or_path=settings, dtype=dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


@contextmanager
def loading_whole() -> Iterator[None]:
    """While a ZeRO-3 Trainer lives, transformers would shard every model that it loads."""
    from transformers.integrations import deepspeed as integration

    before, integration._hf_deepspeed_config_weak_ref = integration._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = before


def set_master_weights(values: dict[nn.Parameter, Tensor]) -> None:
    """Overwrite the fp32 copies that DeepSpeed has made from its bf16 weights."""
    from deepspeed.utils import safe_set_full_fp32_param

    for parameter, value in values.items():
        safe_set_full_fp32_param(parameter, value)


def whole(parameter: nn.Parameter, keep: bool) -> Tensor | None:
    """A parameter's value on the host, if `keep`. Under ZeRO-3 every rank must call this, to bring its shard.

    ZeRO-1 and 2 hold weights as views of one buffer, which transformers would clone where they lie.
    """
    if not hasattr(parameter, "ds_id"):
        return parameter.detach().cpu() if keep else None
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().to("cpu", copy=True) if keep else None
