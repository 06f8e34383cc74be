"""Where jobs run: in this process, or shared out among several, each with a model on its own device."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, cast

from tqdm import tqdm

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Predictor
from drive_leo.workflows.answering import Answerer, Job, Method, Outcome


class Workers(Protocol):
    description: dict[str, Any]

    def run(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        """Yield each job's outcome as it ends."""


def as_predictor(
    model: str | os.PathLike[str] | Predictor, device: str, settings: Mapping[str, Any] | None
) -> Predictor:
    """Load a model by name, or take one that is loaded already."""
    if isinstance(model, str | os.PathLike):
        from drive_leo.inference.loading import load_predictor

        return load_predictor(os.fspath(model), device=device, settings=dict(settings or {}))
    if settings:
        raise DriveLeoError("A loaded model keeps its settings; give them to load_predictor instead.")
    return model


class _InProcess:
    def __init__(self, predictor: Predictor, method: Method) -> None:
        self.description = predictor.describe()
        self._answerer = Answerer(predictor, method)

    def run(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        return map(self._answerer, jobs)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve(
    pipe: Connection,
    first: bool,
    model: str,
    device: str,
    settings: dict[str, Any],
    method: Method,
    threads: int,
) -> None:
    """A worker: send the model's description, then an outcome for each job, or else the error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    # Progress bars would make a lock between processes, which a worker that is killed leaks.
    tqdm.set_lock(threading.RLock())
    # Only now, since torch reads the number of threads when it is imported.
    from drive_leo.inference.loading import load_predictor

    try:
        answerer = Answerer(
            load_predictor(model, device=device, settings=settings, warn_untrained=first), method
        )
        pipe.send(answerer.predictor.describe())
        while True:
            pipe.send(answerer(pipe.recv()))
    except EOFError:
        return
    except (DriveLeoError, OSError) as error:
        pipe.send(error)


def worker_devices(device: str, count: int) -> list[str]:
    """A GPU each, or the CPU for all."""
    import torch

    from drive_leo.checkpoints.devices import choose_device

    kind = choose_device(device)[0].type
    if kind == "cpu":
        return ["cpu"] * count
    present = torch.cuda.device_count() if kind == "cuda" else 1
    if count > present:
        raise DriveLeoError(f"--nproc {count} needs a GPU each, and there are {present}; lower it.")
    return [f"cuda:{index}" for index in range(count)]


def _receive(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise DriveLeoError(
            "A worker ended early, most often for lack of memory; run the same command to go on, "
            "with a lower --nproc if it happens again."
        ) from None
    if isinstance(message, Exception):
        raise message
    return message


class _Pool:
    def __init__(self, pipes: list[Connection]) -> None:
        self._pipes = pipes
        self.description, *others = map(_receive, pipes)
        if any(other["weights"] != self.description["weights"] for other in others):
            raise DriveLeoError("The workers loaded different weights; run again once the model is written.")

    def run(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        # A worker gets its next scene when it is free, so that a slow scene holds up no other.
        jobs = iter(jobs)
        idle, busy = list(self._pipes), []
        while True:
            for job in islice(jobs, len(idle)):
                busy.append(idle.pop())
                busy[-1].send(job)
            if not busy:
                return
            for pipe in cast("list[Connection]", wait(busy)):
                yield _receive(pipe)
                busy.remove(pipe)
                idle.append(pipe)


@contextmanager
def started_workers(
    model: str | os.PathLike[str] | Predictor,
    device: str,
    settings: Mapping[str, Any] | None,
    method: Method,
    count: int,
) -> Iterator[Workers]:
    """Load the model `count` times. No process outlives the block."""
    if count == 1:
        yield _InProcess(as_predictor(model, device, settings), method)
        return
    if not isinstance(model, str | os.PathLike):
        raise DriveLeoError("Each of several processes loads the model itself; give its name or folder.")
    context = multiprocessing.get_context("spawn")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pipes: list[Connection] = []
    processes = []
    try:
        for place in worker_devices(device, count):
            ours, theirs = context.Pipe()
            arguments = (
                theirs,
                not pipes,
                os.fspath(model),
                place,
                dict(settings or {}),
                method,
                max(1, cores // count),
            )
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        yield _Pool(pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()
