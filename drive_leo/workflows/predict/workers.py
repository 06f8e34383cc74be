"""Where jobs run: in this process, or shared out among several, each with a model on its own device."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, cast

from tqdm import tqdm

from drive_leo.endpoint import PREFIX
from drive_leo.errors import DriveLeoError
from drive_leo.inference import loading
from drive_leo.inference.interface import Predictor
from drive_leo.storage.files import StrPath
from drive_leo.workflows.clips import Model
from drive_leo.workflows.predict.answering import Answerer, Job, Method, Outcome

AnyModel = StrPath | Model | Predictor
"""A name or folder to load, or what `load` or `load_predictor` gave."""

_NEXT_JOB = "next job"


class Workers(Protocol):
    """`concurrency` is how many scenes all of them together keep under way."""

    description: dict[str, Any]
    concurrency: int

    def run(self, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
        """Yield each job's outcome as it ends. A failure is raised once the jobs under way have ended."""


@dataclass(frozen=True)
class Assignment:
    """What a worker in another process loads, and how it asks."""

    model: str
    device: str
    dtype: str
    settings: dict[str, Any]
    method: Method


def as_predictor(
    model: AnyModel,
    device: str,
    settings: Mapping[str, Any] | None,
    dtype: str = "auto",
) -> Predictor:
    """Load a model by name, or take one that is loaded already."""
    if isinstance(model, str | os.PathLike):
        return loading.load_predictor(
            os.fspath(model), device=device, settings=dict(settings or {}), dtype=dtype
        )
    if settings or (dtype != "auto" and dtype.lower() != model.describe().get("dtype")):
        raise DriveLeoError("A loaded model keeps its settings; give them when you load it.")
    return model.engine if isinstance(model, Model) else model


def shareable_name(model: AnyModel) -> str:
    """The name by which several processes can each load the model."""
    if not isinstance(model, str | os.PathLike):
        raise DriveLeoError("Each of several processes loads the model itself; give its name or folder.")
    if os.fspath(model).startswith(PREFIX):
        raise DriveLeoError(
            "One process keeps an endpoint busy; leave out --nproc and --nnodes, "
            "and set DRIVE_LEO_OPENAI_CONCURRENCY for more requests at once."
        )
    return os.fspath(model)


class _InProcess:
    def __init__(self, predictor: Predictor, method: Method) -> None:
        self.description = predictor.describe()
        self.concurrency: int = getattr(predictor, "concurrency", 1)
        self._answerer = Answerer(predictor, method)

    def run(self, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
        return self._answerer.run(jobs)


def work_for(pool: Connection, assignment: Assignment, first: bool) -> None:
    """A worker's side of a `Pool`. It returns when it is dismissed, and raises EOFError if the pool is lost.

    It introduces its model. Then, for each run, it asks for jobs, sends their outcomes, and ends with None.
    An error takes the place of the introduction or of the None.
    """

    def next_job() -> Job | None:
        pool.send(_NEXT_JOB)
        return cast("Job | None", pool.recv())

    try:
        predictor = loading.load_predictor(
            assignment.model,
            device=assignment.device,
            settings=assignment.settings,
            warn_untrained=first,
            dtype=assignment.dtype,
        )
        own = _InProcess(predictor, assignment.method)
        pool.send((own.description, own.concurrency))
        while pool.recv():
            for outcome in own.run(iter(next_job, None)):
                pool.send(outcome)
            pool.send(None)
    except (DriveLeoError, OSError) as error:
        pool.send(error)
        pool.recv()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _child(pool: Connection, assignment: Assignment, first: bool, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # torch reads this when it is imported, which is later.
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    # Progress bars would make a lock between processes, which a worker that is killed leaks.
    tqdm.set_lock(threading.RLock())
    with suppress(EOFError, ConnectionError):
        work_for(pool, assignment, first)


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
        return pipe.recv()
    except (EOFError, OSError):
        return DriveLeoError(
            "A worker ended early, most often for lack of memory; run the same command to go on, "
            "with a lower --nproc if it happens again."
        )


def _send(pipe: Connection, message: object) -> None:
    """A worker that is lost shows at the next `_receive`."""
    with suppress(OSError):
        pipe.send(message)


class _Shares:
    """A run of neighbouring scenes for each worker, since neighbours share frames."""

    def __init__(self, jobs: Sequence[Job], count: int) -> None:
        self._runs = [
            deque(jobs[len(jobs) * n // count : len(jobs) * (n + 1) // count]) for n in range(count)
        ]

    def take(self, worker: int) -> Job | None:
        """A worker that has finished its run takes over the far half of the longest."""
        own = self._runs[worker]
        if not own and (longest := max(self._runs, key=len)):
            own.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
        return own.popleft() if own else None


class Pool:
    """Workers in other processes, on this machine or others, each running `work_for` at a pipe's far end."""

    def __init__(self, pipes: Sequence[Connection]) -> None:
        self._pipes = pipes
        introductions = []
        for introduction in map(_receive, pipes):
            if isinstance(introduction, Exception):
                raise introduction
            introductions.append(introduction)
        self.description: dict[str, Any] = introductions[0][0]
        self.concurrency: int = sum(concurrency for _, concurrency in introductions)
        for other, _ in introductions:
            for name in ("weights", "dtype", "prompt", "decoding"):
                if other.get(name) != self.description.get(name):
                    raise DriveLeoError(
                        f"The workers' models differ in their {name}; run again once the model is written, "
                        "with the same options and --dtype on every machine."
                    )

    def run(self, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
        shares = _Shares(list(jobs), len(self._pipes))
        busy = {pipe: worker for worker, pipe in enumerate(self._pipes)}
        failure = None
        for pipe in busy:
            _send(pipe, True)
        while busy:
            for pipe in cast("list[Connection]", wait(busy)):
                message = _receive(pipe)
                if isinstance(message, Outcome):
                    yield message
                elif message == _NEXT_JOB:
                    _send(pipe, None if failure else shares.take(busy[pipe]))
                else:
                    failure = failure or message
                    del busy[pipe]
        if failure:
            raise failure


def dismiss(pipes: Iterable[Connection]) -> None:
    for pipe in pipes:
        _send(pipe, False)


@contextmanager
def started_workers(
    model: AnyModel,
    device: str,
    settings: Mapping[str, Any] | None,
    method: Method,
    count: int,
    dtype: str = "auto",
) -> Iterator[Workers]:
    """Load the model `count` times. No process outlives the block."""
    if count == 1:
        yield _InProcess(as_predictor(model, device, settings, dtype), method)
        return
    assignment = Assignment(shareable_name(model), device, dtype, dict(settings or {}), method)
    context = multiprocessing.get_context("spawn")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pipes: list[Connection] = []
    processes = []
    try:
        for place in worker_devices(device, count):
            ours, theirs = context.Pipe()
            arguments = (theirs, replace(assignment, device=place), not pipes, max(1, cores // count))
            process = context.Process(target=_child, args=arguments, daemon=True)
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        yield Pool(pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()
