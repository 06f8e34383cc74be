"""Running one function on every rank of one or more machines, under torchrun. Any command may use it."""

import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from drive_leo.errors import DriveLeoError
from drive_leo.launch import worker
from drive_leo.launch.signals import Stopped, handling_signals

Result = TypeVar("Result")

SECONDS_TO_SAVE = 600
"""How long ranks get, after SIGTERM, to finish their step and save."""


def run_ranks(
    work: Callable[[], Result],
    *,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
    to_save_memory: str = "lower --nproc",
) -> list[Result]:
    """Call `work` in `nproc` new processes, and return what it gave in each of this machine's.

    `work` and its result are pickled, so give a module's function or a `partial` of one. It finds its place
    in the variables RANK, LOCAL_RANK and WORLD_SIZE. `torchrun` holds torchrun's flags, without their dashes.
    A rank's DriveLeoError is raised here. SIGTERM is passed on to the ranks, and then raises `Stopped`.
    """
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    flags, _kept_open = _meeting(nproc, nnodes, dict(torchrun or {}))
    for logger in ("torch.distributed", "torch.distributed.elastic.agent.server.api"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="drive-leo-") as name, handling_signals():
        folder = Path(name)
        (folder / worker.WORK_NAME).write_bytes(pickle.dumps(work))
        try:
            run(parse_args([*flags, "-m", worker.__name__, name]))
        except SignalException:
            raise _reported(folder, worker.FAULT, worker.STOP) or Stopped() from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            killed = f" (SIGKILL, often from lack of memory: {to_save_memory})" * (failure.exitcode == -9)
            # That torchrun stopped the others is no news where a rank has crashed.
            stops = [worker.STOP] * (failure.exitcode in (1, -signal.SIGTERM))
            raise _reported(folder, worker.FAULT, *stops) or DriveLeoError(
                f"Rank {rank} ended with status {failure.exitcode}{killed}; run the same command to go on."
            ) from None
        return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"*{worker.RESULT}"))]


def refuse_outer_torchrun() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise DriveLeoError("drive-leo starts torchrun itself; run it directly, with --nproc and --nnodes.")


def _meeting(nproc: int, nnodes: int, flags: dict[str, str]) -> tuple[list[str], Any]:
    """torchrun's flags, and on one machine the store that it will share."""
    import torch

    refuse_outer_torchrun()
    if nnodes > 1 and not {"rdzv-endpoint", "master-addr"} & flags.keys():
        raise DriveLeoError("--nnodes needs a meeting place; give --rdzv-endpoint or --master-addr.")
    store = None
    if not flags:
        # torchrun's own store would listen on every address. This one has a free port, on this machine alone.
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
        flags = {"master-addr": host, "master-port": str(port), "local-addr": host}
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    flags |= {"nproc-per-node": str(nproc), "nnodes": str(nnodes), "shutdown-timeout": str(SECONDS_TO_SAVE)}
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    return [f"--{flag}={value}" for flag, value in flags.items()], store


def _reported(folder: Path, *suffixes: str) -> DriveLeoError | None:
    """The first message that a rank wrote down, of the first kind that there is."""
    for suffix in suffixes:
        if messages := sorted(folder.glob(f"[!.]*{suffix}")):
            return (Stopped if suffix == worker.STOP else DriveLeoError)(messages[0].read_text("utf-8"))
    return None
