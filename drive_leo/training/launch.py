"""`train`: check a recipe, and run it in this process or under torchrun."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from drive_leo.arguments import typed_call
from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.devices import choose_device, warn_if_emulated
from drive_leo.errors import DriveLeoError
from drive_leo.launch.ranks import refuse_outer_torchrun, run_ranks
from drive_leo.launch.signals import Stopped
from drive_leo.progress import notify
from drive_leo.storage.files import StrPath
from drive_leo.training.job import TrainingJob, prepare_job
from drive_leo.training.parts import unfreeze
from drive_leo.training.planning.survey import Roots, check_job
from drive_leo.training.recipe import Overrides, Recipe, load_recipe
from drive_leo.training.run_folder import RunFolder
from drive_leo.training.zero import require_deepspeed

Result = TypeVar("Result")


@typed_call
def train(
    recipe: StrPath,
    overrides: Overrides = (),
    *,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> Path:
    """Run a recipe, or go on from its last checkpoint, and return the folder that holds the model.

    `torchrun` holds more of torchrun's flags, without their dashes, for several machines.
    """
    resolved = load_recipe(recipe, overrides)
    folder = RunFolder(resolved.output)
    try:
        run_recipe(resolved, nproc, nnodes, torchrun)
    except Stopped:
        if not folder.finished:
            raise
    return folder.path


def run_recipe(
    recipe: Recipe, nproc: int, nnodes: int = 1, torchrun: Mapping[str, str] | None = None
) -> None:
    """`train` for a caller with more to do: a signal raises `Stopped` even if the run could finish."""
    if min(nproc, nnodes) < 1:
        raise DriveLeoError(
            f"nproc={nproc} and nnodes={nnodes} leave no process to train in; give 1 or more."
        )
    job = prepare_job(recipe, nproc * nnodes)
    folder = job.checked_folder()
    if not folder.finished:
        check_launch(job, nproc)
        on_ranks(_train_rank, job, nproc, nnodes, torchrun)
        return
    # `auto` means here what it meant where the run was trained, but may not stand for a dtype that was named.
    if folder.record()["recipe"]["dtype"] != recipe.dtype:
        folder.check({"precision": str(choose_device(recipe.device, recipe.dtype)[1])})
    notify(f"{folder.path} already holds this run, finished; it is left as it is.")


def check_launch(job: TrainingJob, nproc: int) -> Roots:
    """Find all that can be found before the weights load: in the machine, the recipe and the data."""
    refuse_outer_torchrun()
    device, dtype = choose_device(job.recipe.device, job.recipe.dtype)
    if job.deepspeed:
        require_deepspeed()
    if device.type == "cuda" and nproc > torch.cuda.device_count():
        raise DriveLeoError(
            f"--nproc {nproc} needs as many GPUs, but there are {torch.cuda.device_count()}; lower it."
        )
    if device.type == "mps" and (job.ranks > 1 or job.deepspeed):
        raise DriveLeoError(
            "An Apple GPU trains in one process; drop --nproc and deepspeed, or set device=cpu."
        )
    warn_if_emulated(device, dtype)
    config = job.source.config()
    unfreeze(skeleton(config), job.recipe)
    return check_job(job, job.fitted(job.source.processor(config)))


def on_ranks(
    work: Callable[[TrainingJob], Result],
    job: TrainingJob,
    nproc: int,
    nnodes: int,
    torchrun: Mapping[str, str] | None,
) -> Result:
    """Call `work` with each rank's job. Returns what this machine's first rank gave."""
    if job.ranks == 1 and not job.deepspeed:
        return work(job)
    advice = "ask for the host memory that --dry-run estimates, or lower micro_batch_tokens"
    numbered = partial(_as_rank, work, job)
    return run_ranks(numbered, nproc=nproc, nnodes=nnodes, torchrun=torchrun, to_save_memory=advice)[0]


def _as_rank(work: Callable[[TrainingJob], Result], job: TrainingJob) -> Result:
    return work(replace(job, rank=int(os.environ["RANK"])))


def _train_rank(job: TrainingJob) -> None:
    # The Trainer takes seconds to import, which a launcher need not spend.
    from drive_leo.training.session import run_rank

    run_rank(job)
