"""From the model that a workflow is given to its engine: here, on every rank, or in a Slurm job."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.inference import loading
from drive_leo.inference.interface import Engine
from drive_leo.launch.crew import Crew, Done, share_work
from drive_leo.launch.sbatch import write_script
from drive_leo.storage.files import StrPath
from drive_leo.workflows.clips import Model

AnyModel = StrPath | Model | Engine
"""A name or folder to load, or what `load` or `load_engine` gave."""

_WORKING_BYTES = 6 * 2**30
"""What a process needs besides weights: libraries, caches, the batch and a judge."""
_UNKNOWN_WEIGHTS_BYTES = 32 * 2**30


def as_engine(
    model: AnyModel, device: str, settings: Mapping[str, Any] | None, dtype: str = "auto"
) -> Engine:
    """Load a model by name, or take one that is loaded already."""
    if isinstance(model, str | os.PathLike):
        return loading.load_engine(model, device=device, settings=settings, dtype=dtype)
    if settings or (dtype != "auto" and dtype.lower() != model.describe().get("dtype")):
        raise DriveLeoError("A loaded model keeps its settings; give them when you load it.")
    return model.engine if isinstance(model, Model) else model


def on_engines(
    lead: Callable[[Crew[Engine]], Done],
    model: AnyModel,
    *,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> Done | None:
    """`share_work`, with the model's engine as each rank's worker."""
    _check_ranks(model, nproc, nnodes)
    load = partial(as_engine if nproc * nnodes == 1 else _ranks_engine, model, device, settings, dtype)
    return share_work(lead, load, nproc=nproc, nnodes=nnodes, torchrun=torchrun)


def _check_ranks(model: AnyModel, nproc: int, nnodes: int) -> None:
    if min(nproc, nnodes) < 1:
        raise DriveLeoError(f"--nproc is {nproc} and --nnodes is {nnodes}; give 1 or more.")
    if nproc * nnodes == 1:
        return
    if not isinstance(model, str | os.PathLike):
        raise DriveLeoError("Each of several processes loads the model itself; give its name or folder.")
    if loading.engine_kind(model) == "openai":
        raise DriveLeoError(
            "One process keeps an endpoint busy; leave out --nproc and --nnodes, "
            "and set DRIVE_LEO_OPENAI_CONCURRENCY for more requests at once."
        )


def ranks_device(device: str) -> str:
    """Under torchrun: a GPU for each of a machine's ranks, or the CPU for all."""
    import torch

    from drive_leo.checkpoints.devices import choose_device

    kind, ranks = choose_device(device)[0].type, int(os.environ["LOCAL_WORLD_SIZE"])
    present = torch.cuda.device_count() if kind == "cuda" else 1
    if kind != "cpu" and ranks > present:
        raise DriveLeoError(f"--nproc {ranks} needs a GPU each, and there are {present}; lower it.")
    return f"cuda:{os.environ['LOCAL_RANK']}" if kind == "cuda" else kind


def _ranks_engine(model: Any, device: str, settings: Mapping[str, Any] | None, dtype: str) -> Engine:
    first, device = os.environ["RANK"] == "0", ranks_device(device)
    return loading.load_engine(model, device=device, settings=settings, dtype=dtype, warn_untrained=first)


def write_sbatch(
    script: Path,
    words: Sequence[str],
    model: str | None,
    device: str,
    settings: Mapping[str, Any],
    nproc: int,
    nnodes: int,
    **job: Any,
) -> None:
    """`write_script`, which takes `job`, asking for the memory and GPUs that the model needs."""
    from drive_leo.checkpoints.loading import resolve_model
    from drive_leo.training.planning.memory import host_bytes_to_load

    kind, weights = model and loading.engine_kind(model), 0.0
    if model:
        _check_ranks(model, nproc, nnodes)
        unseen = {"openai": 0, "hf": _UNKNOWN_WEIGHTS_BYTES}
        weights = unseen[kind] if kind in unseen else host_bytes_to_load(resolve_model(model, settings))
    memory, gpus = nproc * (weights + _WORKING_BYTES), device != "cpu" and kind != "openai"
    write_script(script, words, memory=memory, gpus=gpus, nproc=nproc, nnodes=nnodes, **job)
