"""Sharing tasks among ranks that each hold a worker, such as a model. The first rank leads, and alone writes.

Tasks and results pass through torchrun's store, so no rank waits for another, and a result that was posted
outlives the rank that made it.
"""

import pickle
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.launch.ranks import run_ranks
from drive_leo.launch.signals import Stopped, handling_signals, interrupting


class Describable(Protocol):
    def describe(self) -> dict[str, Any]:
        """All that decides its results. The ranks' must agree, but for their `device`."""


Worker = TypeVar("Worker", bound=Describable)
Task = TypeVar("Task")
Done = TypeVar("Done")
Work = Callable[[Worker, Iterable[Task]], Iterable[Done]]

_POLL_SECONDS, _BEAT_SECONDS, _SILENT_SECONDS = 0.02, 5, 120


class Crew(Generic[Worker]):
    """What `lead` is given. Without a store, this process is all of it."""

    def __init__(self, load: Callable[[], Worker], store: Any = None, size: int = 1) -> None:
        self._load, self._store, self.size, self._rounds = load, store, size, count()

    @cached_property
    def worker(self) -> Worker:
        """This rank's own, loaded when it is first wanted."""
        return self._load()

    def map(self, work: Work[Worker, Task, Done], tasks: Sequence[Task]) -> Generator[Done, None, None]:
        """Yield, as they come, the results of `work(worker, its_tasks)` on every rank. Read it to the end.

        `work`, the tasks and the results are pickled, each to under 8 MB. After a failure or a signal, no
        task starts, and what was finished is yielded before that is raised.
        """
        if self._store is None:
            yield from work(self.worker, tasks)
            return
        store, name, signals = self._store, str(next(self._rounds)), list[int]()
        order = pickle.dumps((work, name, len(tasks), self.worker.describe()))
        for index, task in enumerate(tasks):
            store.set(f"{name}/task/{index}", pickle.dumps(task))
        for rank in range(self.size):
            store.queue_push(f"orders/{rank}", order)
        heard, failure = dict.fromkeys(range(self.size), time.monotonic()), None
        with handling_signals(lambda number, _: signals.append(number)):
            while heard:
                if store.queue_len("posts"):
                    rank, kind, value = pickle.loads(store.queue_pop("posts"))
                elif signals:
                    raise failure or Stopped()
                elif time.monotonic() - heard[rank := min(heard, key=heard.__getitem__)] > _SILENT_SECONDS:
                    kind, value = "end", DriveLeoError(f"Rank {rank} was lost; run the command again.")
                else:
                    time.sleep(_POLL_SECONDS)
                    continue
                if rank in heard:
                    heard[rank] = time.monotonic()
                if kind == "result":
                    yield value
                elif kind == "end":
                    heard.pop(rank, None)
                    failure = failure or value
                if failure or signals:
                    store.set(f"{name}/stop", "")
        if failure or signals:
            raise failure or Stopped()

    def _post(self, rank: int, kind: str, value: object = None) -> None:
        self._store.queue_push("posts", pickle.dumps((rank, kind, value)))

    def _beat(self, rank: int, over: threading.Event) -> None:
        """A machine that loses power closes no connection, so only its silence tells."""
        while not over.wait(_BEAT_SECONDS):
            self._post(rank, "beat")

    def _claims(self, rank: int, name: str, total: int) -> Iterator[Any]:
        """A rank's own run of neighbours, which share frames, then the others' runs from the far end."""
        store = self._store
        for owner in (*range(rank, self.size), *range(rank)):
            run = range(total * owner // self.size, total * (owner + 1) // self.size)
            for own in run:
                if store.check([f"{name}/stop"]) or store.add(f"{name}/taken/{owner}", 1) > len(run):
                    break
                index = own if owner == rank else run[-store.add(f"{name}/helped/{owner}", 1)]
                yield pickle.loads(store.get(f"{name}/task/{index}"))

    def _obey(self, rank: int) -> DriveLeoError | None:
        """Work until the leader has ended, and return its fault. A failure waits for the leader to see it."""
        failed = False
        while True:
            try:
                if rank and not failed:
                    self.worker  # noqa: B018  Loaded while the leader loads its own.
                while not self._store.queue_len(f"orders/{rank}"):
                    time.sleep(_POLL_SECONDS)
                order = pickle.loads(self._store.queue_pop(f"orders/{rank}"))
                if order is None or isinstance(order, DriveLeoError):
                    return order
                work, name, total, leaders = order
                own = self.worker.describe()
                if other := [key for key in leaders if key != "device" and own.get(key) != leaders[key]]:
                    raise DriveLeoError(
                        f"The ranks' models differ in their {other[0]}; run again once the model is written, "
                        "with the same options and --dtype on every machine."
                    )
                for result in work(self.worker, self._claims(rank, name, total)):
                    self._post(rank, "result", result)
                self._post(rank, "end")
            except Exception as error:
                failed = True
                self._post(rank, "end", _as_fault(error, rank))
                if not isinstance(error, DriveLeoError | OSError):
                    traceback.print_exc()


def share_work(
    lead: Callable[[Crew[Worker]], Done],
    load: Callable[[], Worker],
    *,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> Done | None:
    """Call `lead` on the first rank, with a crew whose ranks each call `load`. Other machines get None.

    One rank runs in this process. For more, `lead`, `load` and the result are pickled, as for `run_ranks`.
    """
    if nproc * nnodes == 1:
        return lead(Crew(load))
    return run_ranks(partial(_rank, lead, load), nproc=nproc, nnodes=nnodes, torchrun=torchrun)[0]


def _as_fault(error: BaseException, rank: int) -> DriveLeoError:
    if isinstance(error, DriveLeoError):
        return Stopped() if isinstance(error, Stopped) else DriveLeoError(str(error))
    return DriveLeoError(f"Rank {rank} failed ({first_line(error)}); run the same command to go on.")


def _rank(lead: Callable[[Crew[Worker]], Done], load: Callable[[], Worker]) -> Done | None:
    from torch.distributed import DistError, PrefixStore, rendezvous  # type: ignore[attr-defined]

    store, rank, size = next(rendezvous("env://"))
    crew, over = Crew(load, PrefixStore("drive-leo", store), size), threading.Event()
    helpers = [threading.Thread(target=crew._beat, args=(rank, over), daemon=True)]
    helpers += [threading.Thread(target=crew._obey, args=(0,), daemon=True)] * (rank == 0)
    for helper in helpers:
        helper.start()
    result = fault = None
    try:
        with interrupting():
            if rank == 0:
                result = lead(crew)
            elif fault := crew._obey(rank):
                raise fault
    except DistError:
        raise DriveLeoError("The first rank's machine has stopped; run the same command to go on.") from None
    except Exception as error:
        fault = _as_fault(error, rank)
        raise
    finally:
        over.set()
        for other in range(size * (rank == 0)):
            crew._store.queue_push(f"orders/{other}", pickle.dumps(fault))
    for helper in helpers:
        helper.join()
    return result
