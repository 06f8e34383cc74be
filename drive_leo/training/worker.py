"""What torchrun starts on each rank: `python -m drive_leo.training.worker FOLDER`.

The folder holds the launcher's recipe, and takes the message of a rank that fails.
"""

import os
import sys
import threading
import time
import warnings
from pathlib import Path

RECIPE_NAME = "recipe.json"


def _follow_launcher(launcher: int) -> None:
    """torchrun's ranks outlive a launcher that is killed, and would go on writing to the run."""
    while os.getppid() == launcher:
        time.sleep(0.1)
    os._exit(1)


def main(folder: Path) -> None:
    threading.Thread(target=_follow_launcher, args=(os.getppid(),), daemon=True).start()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # DeepSpeed logs to standard output.
    warnings.filterwarnings(
        "ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning
    )  # ZeRO-3's calls.

    import torch.distributed as dist

    from drive_leo.errors import DriveLeoError
    from drive_leo.files import write_text
    from drive_leo.training.job import prepare_job
    from drive_leo.training.recipe import Recipe
    from drive_leo.training.session import run_rank

    rank = int(os.environ["RANK"])
    try:
        recipe = Recipe.model_validate_json((folder / RECIPE_NAME).read_bytes())
        run_rank(prepare_job(recipe, int(os.environ["WORLD_SIZE"])), rank)
    except (DriveLeoError, OSError) as error:
        write_text(folder / f"{time.time_ns()}.error", str(error))
        os._exit(1)
    except RuntimeError:
        if any(folder.glob("*.error")):
            os._exit(1)  # This rank only lost its connection to the one that failed.
        raise
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
