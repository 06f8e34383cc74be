"""The one thread that runs a model for all of its callers: a waiting queue, a running batch and budgets."""

import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.inference.decoding import Batch, Branch, Past, Prefix, Run, shared_start
from drive_leo.inference.drafting import draft
from drive_leo.inference.interface import Answer, abandoned
from drive_leo.inference.sampling import Draw, choose, summary, token_of
from drive_leo.inference.writing import Token, Writer
from drive_leo.inputs import moved
from drive_leo.progress import notify
from drive_leo.recent import Recent

BRANCH_TOKENS = 8192
"""Questions join the batch until their prompts and usual answers could take this many tokens,"""
SCENE_TOKENS = 16384
"""or their scenes take this many, each counted as the longest,"""
MOST_ROWS, MOST_SCENES = 64, 8
"""or there are this many questions. No scene is encoded while this many are at work."""
LIVE_TOKENS = 32768
"""If long answers grow past this many, the newest question waits, and is later read again."""
BURST = 8
"""A GPU's steps between two looks at its tokens."""
_USUAL_ANSWER = 256
_LINGER_SECONDS = 0.05
NOT_FINITE = "The model's output is not finite, so its weights are damaged; load others."

Done = TypeVar("Done")


@dataclass(eq=False)
class Request:
    """One question. Its caller reads `tokens()`, and calls `leave()` when it wants no more.

    With a `given` answer nothing is decoded: its tokens are scored in the prefill.
    """

    prefix: Prefix
    prompt: list[int]
    writer: Writer
    draw: Draw
    follows: bool
    given: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.written: list[int] = []
        self.outbox: queue.SimpleQueue[Token | Exception] = queue.SimpleQueue()
        self.alone = self._left = False
        self._abandoned = abandoned()

    @property
    def room(self) -> int:
        return len(self.prompt) + (len(self.given) or min(self.writer.limit, _USUAL_ANSWER))

    @property
    def left(self) -> int:
        """The tokens up to the next point at which it may be full."""
        to_limit = self.writer.limit - len(self.written)
        return to_limit if to_limit > 0 else to_limit + self.writer.spare

    @property
    def gone(self) -> bool:
        return self._left or self._abandoned.is_set()

    def leave(self) -> None:
        self._left = True

    def tokens(self) -> Iterator[Token]:
        while not isinstance(item := self.outbox.get(), Exception):
            yield item
        raise item

    def answers(self, *, only_last: bool) -> Iterator[Answer]:
        yield from self.writer.answers(self.tokens(), only_last=only_last)
        self.leave()


@dataclass
class _Task:
    work: Callable[[], Any]
    result: Future[Any] = field(default_factory=Future)
    abandoned: threading.Event = field(default_factory=abandoned)


class _NotFiniteError(DriveLeoError):
    def __init__(self, requests: list[Request]) -> None:
        super().__init__(NOT_FINITE)
        self.requests = requests


def _explained(error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):
        return DriveLeoError("The device ran out of memory; lower frames or max_tiles.")
    return DriveLeoError(NOT_FINITE) if isinstance(error, _NotFiniteError) else error


def _stopped() -> Exception:
    return DriveLeoError("The work was stopped, since its caller had gone.")


class Scheduler:
    """Each turn does the first that it can of: encode a scene, prefill a scene's questions, and decode.

    Filling the batch first is what makes its steps worth their read of the weights. The thread ends when
    there is nothing to do, and with it everything that holds the model.
    """

    def __init__(
        self,
        new_batch: Callable[[], Batch],
        end_token: int,
        watched: Sequence[int],
        past_bytes: float,
        burst: bool,
        free_rows: int,
    ) -> None:
        """Each token comes with the odds of the `watched` ones. A step reads `free_rows` as fast as one."""
        self._new_batch, self.end_token, self._watched = new_batch, end_token, watched
        self._burst, self._free_rows = burst, free_rows
        self._batch = new_batch()
        self._watching = torch.tensor(watched, dtype=torch.long, device=self._batch.device)
        self._pasts: Recent[tuple[str, tuple[int, ...]], Past] = Recent(past_bytes, 256)
        self._changed = threading.Condition()
        self._arrived: list[Request] = []
        self._tasks: deque[_Task] = deque()
        self._working = False
        # These two are the thread's alone.
        self._waiting: list[Request] = []
        self._running: dict[Request, Branch] = {}

    def run(self, work: Callable[[], Done]) -> Done:
        """Have the thread do this between two steps, and wait for it."""
        task = _Task(work)
        with self._changed:
            self._tasks.append(task)
            self._wake()
        try:
            return task.result.result()
        finally:
            task.result.cancel()

    def submit(self, requests: Sequence[Request]) -> None:
        with self._changed:
            self._arrived += requests
            self._wake()

    def _wake(self) -> None:
        self._changed.notify()
        if not self._working:
            # Not a daemon, since one that is killed inside PyTorch aborts the process.
            threading.Thread(target=self._work, name="drive-leo engine", daemon=False).start()
            self._working = True

    def _has_work(self) -> bool:
        with self._changed:
            if not (self._arrived or self._tasks or self._waiting or self._running):
                self._working = self._changed.wait_for(
                    lambda: bool(self._arrived or self._tasks), _LINGER_SECONDS
                )
                if not self._working:
                    self._batch.rest()
                    return False
            self._waiting += self._arrived
            self._arrived = []
            return True

    def _work(self) -> None:
        model = self._batch.model
        torch.get_num_threads()  # Gives a new thread the number that the process has chosen.
        # A model that is being trained has fp32 weights among its bf16 ones.
        mixed = len({weight.dtype for weight in model.parameters() if weight.ndim > 1}) > 1
        place = torch.cuda.device(model.device if model.device.type == "cuda" else -1)
        autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False)
        # Inference mode is quicker, but what a model caches under it could never be used in training.
        with torch.inference_mode(self._batch.packed), torch.no_grad(), place, autocast:
            while self._has_work():
                self._turn()

    def _turn(self) -> None:
        requests = list(self._running)
        try:
            self._drop_gone()
            self._make_room()
            if (
                self._tasks
                and len({request.prefix for request in (*self._running, *self._waiting)}) < MOST_SCENES
            ):
                self._do(self._tasks.popleft())
            elif requests := self._admissible():
                self._prefill(requests)
            elif requests := list(self._running):
                self._decode(requests)
        except Exception as error:
            self._recover(error.requests if isinstance(error, _NotFiniteError) else requests, error)

    def _do(self, task: _Task) -> None:
        if task.result.set_running_or_notify_cancel():
            try:
                if task.abandoned.is_set():
                    raise _stopped()
                task.result.set_result(task.work())
            except Exception as error:
                task.result.set_exception(_explained(error))

    def _drop_gone(self) -> None:
        for request in [request for request in (*self._waiting, *self._running) if request.gone]:
            request.outbox.put(_stopped())
            if request in self._running:
                self._finish(request)
            else:
                self._waiting.remove(request)

    def _make_room(self) -> None:
        while len(self._running) > 1 and _live(self._running) > LIVE_TOKENS:
            newest, branch = self._running.popitem()
            self._batch.rewind(branch, 0)
            self._waiting.insert(0, newest)

    def _admissible(self) -> list[Request]:
        """The first scene's waiting questions, if all fit. Any batch then gives them the same first pass."""
        requests: list[Request] = []
        for request in self._waiting:
            if request.prefix is self._waiting[0].prefix:
                if not _fits([*requests, request]):
                    break
                requests.append(request)
        return requests if requests and _fits([*self._running, *requests]) else []

    def _source(self, request: Request, others: Iterable[Branch]) -> tuple[Past | Branch | None, int]:
        """What saves the most reading: an earlier turn, or another question that starts alike."""
        digest, ids = request.prefix.digest, (request.prompt + request.written)[:-1]
        pasts = [past for (scene, _), past in self._pasts.items() if request.follows and scene == digest]
        sources: list[tuple[Past | Branch | None, int]] = [(None, 0), *((p, p.usable(ids)) for p in pasts)]
        sources += [(branch, shared_start(branch.ids, ids)) for branch in others if not branch.states]
        return max(sources, key=lambda source: source[1])

    def _prefill(self, requests: list[Request]) -> None:
        """The draws of one question read it once, and then fork."""
        batch, runs, twins = self._batch, dict[object, Run](), dict[Request, tuple[tuple[int, ...], int]]()
        for request in requests:
            path = [*request.prompt, *request.written, *request.given[:-1]]
            twins[request] = twin = tuple(path), len(request.given)
            if twin not in runs:
                branch = batch.open(request.prefix, *self._source(request, (run[0] for run in runs.values())))
                runs[twin] = batch.extend(branch, path[len(branch.ids) :])
        hidden = dict(zip(runs, batch.read(list(runs.values())), strict=True))
        for request, twin in twins.items():
            self._running[request] = batch.open(request.prefix, runs[twin][0], len(twin[0]))
            self._waiting.remove(request)
        for branch, _, _ in runs.values():
            batch.rewind(branch, 0)
        for request in requests:
            if request.given:
                self._score(request, hidden[twins.pop(request)])
            elif request.prefix.states:
                # An answer may come back as other tokens, and state cannot be wound back to here.
                self._remember(request)
        if twins:
            ends = list(dict.fromkeys(twins.values()))
            logits = batch.logits(torch.stack([hidden[twin][-1] for twin in ends]))
            if len(ends) < len(twins):
                logits = logits[[ends.index(twin) for twin in twins.values()]]
            rows = self._choose([(request, 0) for request in twins], logits)[1].tolist()
            self._write_all(list(twins), [[row] for row in rows])

    def _score(self, request: Request, hidden: Tensor) -> None:
        logits = self._batch.logits(hidden[-len(request.given) :])
        total = float(logits.log_softmax(-1)[range(len(logits)), request.given].sum())
        _check_finite([request], [total])
        self._batch.rewind(self._running.pop(request), 0)
        request.outbox.put(Token(request.given[-1], total, True))

    def _choose(self, rows: Sequence[tuple[Request, int]], logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row is a request's, so many tokens ahead of its last. Gives the tokens, and their summary."""
        tokens = choose(logits, [each.draw._replace(place=len(each.written) + ahead) for each, ahead in rows])
        top = max(request.writer.decoding.logprobs or 0 for request, _ in rows)
        return tokens, summary(logits, tokens, self._watching, top)

    def _decode(self, requests: list[Request]) -> None:
        scenes = list(dict.fromkeys(request.prefix for request in requests))
        requests = sorted(requests, key=lambda request: scenes.index(request.prefix))
        if len(requests) < self._free_rows and not scenes[0].states:
            self._decode_drafts(requests)
            return
        branches, found = [self._running[request] for request in requests], []
        tokens = moved(torch.tensor([request.written[-1] for request in requests]), self._batch.device)
        for ahead in range(min(BURST, max(request.left for request in requests)) if self._burst else 1):
            logits = self._batch.logits(self._batch.step(branches, tokens))
            tokens, table = self._choose([(request, ahead) for request in requests], logits)
            found.append(table)
        steps = torch.stack(found, 1).tolist()
        for request, branch, rows in zip(requests, branches, steps, strict=True):
            branch.ids[-len(rows) :] = [request.written[-1], *(int(row[0]) for row in rows[:-1])]
        self._write_all(requests, steps)

    def _decode_drafts(self, requests: list[Request]) -> None:
        most = self._free_rows // len(requests) - 1
        drafts = {each: draft(each.prompt + each.written, min(most, each.left - 1)) for each in requests}
        runs = [
            self._batch.extend(self._running[each], [each.written[-1], *drafts[each]]) for each in requests
        ]
        places = [(request, ahead) for request in requests for ahead in range(1 + len(drafts[request]))]
        rows = self._choose(places, self._batch.logits(torch.cat(self._batch.read(runs))))[1].tolist()
        kept = []
        for request, (branch, start, end) in zip(requests, runs, strict=True):
            own, rows = rows[: end - start], rows[end - start :]
            right = shared_start(drafts[request], [int(row[0]) for row in own])
            self._batch.rewind(branch, start + 1 + right)
            kept.append(own[: 1 + right])
        self._write_all(requests, kept)

    def _write_all(self, requests: list[Request], steps: list[list[list[float]]]) -> None:
        _check_finite(requests, [sum(row[1] for row in rows) for rows in steps])
        for request, rows in zip(requests, steps, strict=True):
            for row in rows:
                token = token_of(row, self._watched, request.writer.decoding.logprobs or 0, [self.end_token])
                request.written.append(token.id)
                if last := token.ends or request.writer.is_full(request.written):
                    self._finish(request)
                request.outbox.put(token)
                if last:
                    break

    def _remember(self, request: Request) -> None:
        if request.writer.limit > 1:
            past = self._batch.past(self._running[request])
            self._pasts.put((request.prefix.digest, past.ids), past)

    def _finish(self, request: Request) -> None:
        self._remember(request)
        self._batch.rewind(self._running.pop(request), 0)

    def _recover(self, suspects: list[Request], error: Exception) -> None:
        """Start the batch afresh, with each suspect alone, so that only the one at fault fails."""
        together = {*self._running, *suspects}
        others = [request for request in self._waiting if request not in together]
        again = [request for request in (*self._running, *self._waiting) if request in together]
        self._running, self._batch = {}, self._new_batch()
        if len(together) == 1:
            together.pop().outbox.put(_explained(error))
            again = []
        else:
            notify(
                f"note: a batch failed ({first_line(error)[:120]}), so its questions are asked one at a time."
            )
            for request in suspects:
                request.alone = True
        self._waiting = again + others


def _live(requests: Iterable[Request]) -> int:
    return sum(len(request.prompt) + len(request.written) for request in requests)


def _fits(requests: Sequence[Request]) -> bool:
    scenes = {request.prefix for request in requests}
    return len(requests) == 1 or (
        len(requests) <= MOST_ROWS
        and not any(request.alone for request in requests)
        and sum(request.room for request in requests) <= BRANCH_TOKENS
        and _live(requests) <= LIVE_TOKENS // 2
        and (len(scenes) == 1 or len(scenes) * max(each.tokens for each in scenes) <= SCENE_TOKENS)
    )


def _check_finite(requests: Sequence[Request], values: Sequence[float]) -> None:
    if broken := [
        request for request, value in zip(requests, values, strict=True) if not math.isfinite(value)
    ]:
        raise _NotFiniteError(broken)
