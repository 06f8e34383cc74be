"""An sbatch script for `predict` or `evaluate`, checked before it joins the queue."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from drive_leo.endpoint import PREFIX
from drive_leo.launch.sbatch import write_script
from drive_leo.scenes import read_scenes
from drive_leo.storage.files import StrPath
from drive_leo.workflows.predict.run import check_arguments
from drive_leo.workflows.predict.workers import shareable_name

_WORKING_BYTES = 6 * 2**30
"""What a process needs besides weights: libraries, caches, the batch and a judge."""
_UNKNOWN_WEIGHTS_BYTES = 32 * 2**30


def _weights_bytes(model: str, settings: Mapping[str, Any]) -> float:
    if model.startswith(PREFIX):
        return 0
    if model.startswith("hf:"):
        return _UNKNOWN_WEIGHTS_BYTES
    from drive_leo.checkpoints.loading import resolve_model
    from drive_leo.training.planning.memory import host_bytes_to_load

    return host_bytes_to_load(resolve_model(model, settings))


def write_sbatch(
    script: Path,
    words: Sequence[str],
    *,
    scenes: StrPath,
    model: str,
    out: Path,
    table: StrPath | None,
    control: str | None,
    device: str,
    settings: Mapping[str, Any],
    nproc: int,
    nnodes: int,
    cpus: int | None,
    options: Sequence[str],
) -> None:
    """Write a job that runs `drive-leo WORDS`. The rest is what those words say, and sbatch's `options`."""
    check_arguments(scenes, out, table, control, nproc, nnodes)
    read_scenes(scenes)
    if nproc * nnodes > 1:
        shareable_name(model)
    write_script(
        script,
        words,
        saves=out,
        memory=nproc * (_weights_bytes(model, settings) + _WORKING_BYTES),
        gpus=device != "cpu" and not model.startswith(PREFIX),
        nproc=nproc,
        nnodes=nnodes,
        cpus=cpus,
        options=options,
    )
