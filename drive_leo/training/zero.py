"""DeepSpeed's settings, and what working with its shards takes. DeepSpeed is imported only when used."""

import importlib.util
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from drive_leo.errors import DriveLeoError
from drive_leo.files import read_json
from drive_leo.presets import shipped_folder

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


def whole(parameter: nn.Parameter, keep: bool) -> Tensor | None:
    """A parameter's value, if `keep`. Under ZeRO-3 every rank must call this, to bring its shard."""
    if not hasattr(parameter, "ds_id"):
        return parameter.detach() if keep else None
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().to("cpu", copy=True) if keep else None
