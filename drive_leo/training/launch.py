"""`train`: check a recipe, and run it in this process or under torchrun."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.devices import choose_device
from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath
from drive_leo.progress import notify
from drive_leo.training.job import Job, prepare_job
from drive_leo.training.parts import unfreeze
from drive_leo.training.ranks import SECONDS_TO_SAVE as SECONDS_TO_SAVE
from drive_leo.training.ranks import run_ranks
from drive_leo.training.recipe import Overrides, Recipe, load_recipe
from drive_leo.training.run_folder import RunFolder
from drive_leo.training.signals import Stopped
from drive_leo.training.survey import check_data
from drive_leo.training.zero import require_deepspeed


def train(
    recipe: StrPath | Recipe,
    overrides: Overrides = (),
    *,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> Path:
    """Run a recipe, or go on from its last checkpoint, and return the folder that holds the model.

    `torchrun` holds more of torchrun's flags, without their dashes, for several machines.
    """
    if not isinstance(recipe, Recipe):
        recipe = load_recipe(recipe, overrides)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise DriveLeoError("drive-leo starts torchrun itself; run it directly, with --nproc and --nnodes.")
    job = prepare_job(recipe, nproc * nnodes)
    folder = RunFolder(recipe.output)
    folder.check(job.identity)
    if folder.finished:
        notify(f"{folder.path} already holds this run, finished; it is left as it is.")
        return folder.path
    _check_machine(job, nproc)
    config = job.source.config()
    unfreeze(skeleton(config), recipe)
    check_data(job, job.source.processor(config))
    if job.ranks == 1 and not job.deepspeed:
        from drive_leo.training.session import run_rank

        run_rank(job)
    else:
        try:
            run_ranks(partial(_run_rank, job), nproc=nproc, nnodes=nnodes, torchrun=torchrun)
        except Stopped:
            if not folder.finished:
                raise
    return folder.path


def _check_machine(job: Job, nproc: int) -> None:
    device, _ = choose_device(job.recipe.device)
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


def _run_rank(job: Job) -> None:
    from drive_leo.training.session import run_rank

    run_rank(job, int(os.environ["RANK"]))
