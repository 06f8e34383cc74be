"""`train`: check a recipe, and run it in this process or under torchrun."""

import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.devices import choose_device
from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath
from drive_leo.progress import notify
from drive_leo.training import worker
from drive_leo.training.job import Job, prepare_job
from drive_leo.training.parts import unfreeze
from drive_leo.training.recipe import Overrides, Recipe, load_recipe
from drive_leo.training.run_folder import RunFolder
from drive_leo.training.survey import check_data
from drive_leo.training.zero import require_deepspeed

SECONDS_TO_SAVE = 600
"""How long ranks get, after SIGTERM, to finish their step and save."""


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
        _run_ranks(recipe, nproc, nnodes, dict(torchrun or {}))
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


def _run_ranks(recipe: Recipe, nproc: int, nnodes: int, flags: dict[str, str]) -> None:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    if nnodes > 1 and not {"rdzv-endpoint", "master-addr"} & flags.keys():
        raise DriveLeoError("--nnodes needs a meeting place; give --rdzv-endpoint or --master-addr.")
    if not flags:
        # A free port on this machine alone, so that two runs never meet.
        flags = {"rdzv-backend": "c10d", "rdzv-endpoint": "127.0.0.1:0", "local-addr": "127.0.0.1"}
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    flags |= {"nproc-per-node": str(nproc), "nnodes": str(nnodes), "shutdown-timeout": str(SECONDS_TO_SAVE)}
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="drive-leo-") as name:
        shared = Path(name)
        (shared / worker.RECIPE_NAME).write_text(recipe.model_dump_json(), encoding="utf-8")
        try:
            run(
                parse_args(
                    [*(f"--{flag}={value}" for flag, value in flags.items()), "-m", worker.__name__, name]
                )
            )
        except (ChildFailedError, SignalException) as error:
            if messages := sorted(shared.glob("*.error")):
                raise DriveLeoError(messages[0].read_text(encoding="utf-8")) from None
            if RunFolder(recipe.output).finished:
                return
            cause = "Stopped by a signal"
            if isinstance(error, ChildFailedError):
                rank, failure = error.get_first_failure()
                killed = " (SIGKILL, often from lack of memory: lower micro_batch_tokens)" * (
                    failure.exitcode == -9
                )
                cause = f"Rank {rank} ended with status {failure.exitcode}{killed}"
            raise DriveLeoError(f"{cause}; run the same command to go on from the last checkpoint.") from None
