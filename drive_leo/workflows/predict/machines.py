"""Answering on several machines. torchrun starts the ranks; the first shares out the scenes and writes.

The ranks exchange no tensors, only jobs and outcomes, over connections of their own to the first. So none
waits for another, and one that is lost shows at once.
"""

import os
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, TypeVar

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.launch.ranks import run_ranks
from drive_leo.workflows.predict.workers import Assignment, Pool, Workers, dismiss, work_for, worker_devices

Result = TypeVar("Result")
StartWorkers = Callable[[int], AbstractContextManager[Workers]]
"""Takes the number of scenes to answer."""

_SECONDS_TO_JOIN = 600
_PORT, _KEY = "drive-leo/port", "drive-leo/key"


def on_machines(
    lead: Callable[[StartWorkers], Result],
    assignment: Assignment,
    nproc: int,
    nnodes: int,
    torchrun: Mapping[str, str] | None,
) -> Result | None:
    """Run `lead` on the first rank, with every rank as a worker. Only that rank's machine gets its result."""
    results = run_ranks(partial(_rank, lead, assignment), nproc=nproc, nnodes=nnodes, torchrun=torchrun)
    return next((result for result in results if result is not None), None)


def _rank(lead: Callable[[StartWorkers], Result], assignment: Assignment) -> Result | None:
    from torch.distributed.rendezvous import rendezvous

    devices = worker_devices(assignment.device, int(os.environ["LOCAL_WORLD_SIZE"]))
    assignment = replace(assignment, device=devices[int(os.environ["LOCAL_RANK"])])
    store, rank, ranks = next(rendezvous("env://"))
    if rank:
        try:
            work_for(_join(store), assignment, first=False)
        except (EOFError, OSError):
            raise DriveLeoError(
                "The rank that writes the answers has stopped, and its machine says why; "
                "run the same command to go on."
            ) from None
        return None

    def work_here() -> None:
        with theirs:
            work_for(theirs, assignment, first=True)

    ours, theirs = Pipe()
    pipes = [ours, *_admit(store, ranks - 1)]
    own_worker = threading.Thread(target=work_here, daemon=True)
    own_worker.start()
    result = lead(lambda _: nullcontext(Pool(pipes)))
    dismiss(pipes)
    own_worker.join()
    return result


def _admit(store: Any, count: int) -> list[Connection]:
    host, key = os.environ["MASTER_ADDR"], secrets.token_bytes()
    pipes: list[Connection] = []
    # A machine's own name often resolves to loopback there, so only a literal one keeps the port local.
    with socket.create_server((host if host in ("127.0.0.1", "localhost") else "", 0)) as listener:
        listener.settimeout(_SECONDS_TO_JOIN)
        store.multi_set([_PORT, _KEY], [str(listener.getsockname()[1]), key])
        try:
            while len(pipes) < count:
                pipes.append(_connection(listener.accept()[0]))
                deliver_challenge(pipes[-1], key)
        except (AuthenticationError, EOFError, OSError) as error:
            raise DriveLeoError(
                f"A rank failed to join ({first_line(error)}); let the machines reach any port of {host}."
            ) from None
    return pipes


def _join(store: Any) -> Connection:
    pipe = _connection(socket.create_connection((os.environ["MASTER_ADDR"], int(store.get(_PORT)))))
    answer_challenge(pipe, store.get(_KEY))
    return pipe


def _connection(link: socket.socket) -> Connection:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A machine that loses power closes nothing, and would be waited for without end.
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return Connection(link.detach())
