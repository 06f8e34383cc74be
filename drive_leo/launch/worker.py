"""What torchrun starts on each rank: `python -m drive_leo.launch.worker FOLDER`.

The folder holds the launcher's work, and takes each rank's result or message.
"""

import atexit
import os
import pickle
import sys
import threading
import time
import warnings
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.launch.signals import Stopped
from drive_leo.storage.files import write_text

WORK_NAME = "work.pickle"
RESULT, FAULT, STOP = ".result", ".error", ".stop"
_SECONDS_TO_TIDY = 10


def _follow_the_others(launcher: int, folder: Path) -> None:
    """A rank would outlive a launcher that is killed, and on a GPU it would wait for a rank that failed."""
    while os.getppid() == launcher:
        failed = any(folder.glob(f"*{FAULT}"))
        time.sleep(_SECONDS_TO_TIDY if failed else 0.1)
        if failed:
            break
    os._exit(1)


def _skip_shutdown(finished: threading.Event) -> None:
    """One of Gloo's threads aborts the process if it frees a tensor while Python shuts down."""
    if finished.is_set():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def main(folder: Path) -> None:
    atexit.register(_skip_shutdown, finished := threading.Event())  # Early, to run after the loggers' own.
    threading.Thread(target=_follow_the_others, args=(os.getppid(), folder), daemon=True).start()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # DeepSpeed logs to standard output.
    # ZeRO-3's calls, and accelerate's.
    warnings.filterwarnings(
        "ignore", r"`(torch\.distributed\.\w+|broadcast_buffers)` is deprecated", FutureWarning
    )

    import torch.distributed as dist

    try:
        result = pickle.loads((folder / WORK_NAME).read_bytes())()
    except (DriveLeoError, OSError) as error:
        write_text(folder / f"{time.time_ns()}{STOP if isinstance(error, Stopped) else FAULT}", str(error))
        os._exit(1)
    except RuntimeError:
        if any(path.suffix in (FAULT, STOP) for path in folder.iterdir()):
            os._exit(1)  # This rank only lost its connection to one that ended.
        raise
    (folder / f"{int(os.environ['RANK']):06}{RESULT}").write_bytes(pickle.dumps(result))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    finished.set()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
