"""What the tests run on real ranks. Ranks are slow to start, so one pair trains many runs in turn."""

import os
from dataclasses import replace

import torch.distributed as dist

from drive_leo.errors import DriveLeoError
from tests.training.helpers import logged, rewind


def fail_on_the_second_rank():
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        raise DriveLeoError("The second rank's own message.")
    dist.barrier()


def train_each(jobs):
    """For each job, what its trainer showed on this rank, or its error."""
    import deepspeed

    from drive_leo.training.session import run_rank

    rank, found = int(os.environ["RANK"]), {}
    initialize, sharded = deepspeed.initialize, []

    def watched(*given, model, **named):
        sharded.append(all(each.numel() == 0 for each in model.parameters()))
        return initialize(*given, model=model, **named)

    deepspeed.initialize = watched
    for name, (job, again_from) in jobs.items():
        try:
            trainer = run_rank(replace(job, rank=rank))
        except DriveLeoError as error:
            found[name] = str(error)
            dist.barrier()
            continue
        found[name] = {
            "losses": logged(job.recipe.output),
            "sharded before the engine": sharded[-1:] == [True],
            "buffers": {str(each.dtype) for each in trainer.model.buffers() if each.is_floating_point()},
            "masters": {
                key: deepspeed.utils.safe_get_full_fp32_param(each)
                for key, each in trainer.model.named_parameters()
                if each.requires_grad
            },
        }
        if again_from:
            if rank == 0:
                rewind(job.recipe.output, again_from)
            dist.barrier()
            run_rank(replace(job, rank=rank))
    return found
