"""The one thread that runs a model for all of its callers: a waiting queue, a running batch and budgets."""

import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.inference.decoding import Batch, Branch, EncodedScene, Past, Sampler, next_logits
from drive_leo.inference.fixed_steps import FixedBatch
from drive_leo.inference.interface import abandoned
from drive_leo.inference.writing import Token
from drive_leo.progress import notify
from drive_leo.recent import Recent
from drive_leo.spec import Settings

BRANCH_TOKENS = 8192
"""Questions join the batch until their prompts and answers could take this many tokens,"""
SCENE_TOKENS = 16384
"""or their scenes take this many,"""
MOST_ROWS, MOST_SCENES = 64, 8
"""or there are this many questions, or scenes."""
BURST = 8
"""Fixed steps between two looks at the queue."""
_LINGER_SECONDS = 0.05
NOT_FINITE = "The model's output is not finite, so its weights are damaged; load others."

Done = TypeVar("Done")


class Request:
    """One question. Its caller reads `tokens()`, and calls `leave()` when it wants no more.

    With a `given` answer nothing is decoded: its tokens are scored in the prefill.
    """

    def __init__(
        self, scene: EncodedScene, prompt: list[int], settings: Settings, follows: bool, given: Sequence[int]
    ) -> None:
        self.scene, self.prompt, self.settings, self.follows, self.given = (
            scene,
            prompt,
            settings,
            follows,
            given,
        )
        self.sampler = Sampler(scene, prompt, settings)
        self.written: list[int] = []
        self.outbox: queue.SimpleQueue[Token | Exception] = queue.SimpleQueue()
        self.alone = self._left = False
        self._abandoned = abandoned()

    @property
    def room(self) -> int:
        return len(self.prompt) + (len(self.given) or self.settings.max_new_tokens)

    @property
    def gone(self) -> bool:
        return self._left or self._abandoned.is_set()

    def leave(self) -> None:
        self._left = True

    def tokens(self) -> Iterator[Token]:
        while not isinstance(item := self.outbox.get(), Exception):
            yield item
        raise item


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
        self, new_batch: Callable[[], Batch], end_token: int, yes: list[int], no: list[int], past_bytes: float
    ) -> None:
        self._new_batch, self.end_token, self._yes, self._no = new_batch, end_token, yes, no
        self._batch = new_batch()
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
        with torch.no_grad(), place, autocast:
            while self._has_work():
                self._turn()

    def _turn(self) -> None:
        requests = list(self._running)
        try:
            self._drop_gone()
            if (
                self._tasks
                and len({request.scene for request in (*self._running, *self._waiting)}) < MOST_SCENES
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

    def _admissible(self) -> list[Request]:
        """The first scene's waiting questions, if all fit. Any batch then gives them the same first pass."""
        requests: list[Request] = []
        for request in self._waiting:
            if request.scene is self._waiting[0].scene:
                if not _fits([*requests, request]):
                    break
                requests.append(request)
        return requests if requests and _fits([*self._running, *requests]) else []

    def _prefill(self, requests: list[Request]) -> None:
        room, unread = sum(request.room for request in requests), {}
        for request in requests:
            path = request.prompt + request.written
            pasts = [
                past
                for (scene, _), past in self._pasts.items()
                if request.follows and scene == request.scene.digest
            ]
            past = max(pasts, key=lambda each: each.usable(path), default=None)
            known = past.usable(path) if past else 0
            self._running[request] = branch = self._batch.open(request.scene, room, past, known)
            self._waiting.remove(request)
            unread[branch] = [*path[known:], *request.given[:-1]]
        hidden = dict(zip(requests, self._batch.grow(unread), strict=True))
        for request in requests:
            if request.given:
                self._score(request, hidden.pop(request))
            elif request.scene.states:
                # An answer may come back as other tokens, and state cannot be wound back to here.
                self._remember(request)
        if hidden:
            self._choose(list(hidden), next_logits(self._batch.model, list(hidden.values())))

    def _score(self, request: Request, hidden: Tensor) -> None:
        logits = self._batch.model.logits(hidden[-len(request.given) :])
        total = float(logits.log_softmax(-1)[range(len(logits)), request.given].sum())
        _check_finite([request], [total])
        self._batch.close(self._running.pop(request))
        request.outbox.put(Token(request.given[-1], total, True))

    def _decode(self, requests: list[Request]) -> None:
        last = {self._running[request]: request.written[-1] for request in requests}
        if not isinstance(self._batch, FixedBatch) or any(
            request.settings.temperature for request in requests
        ):
            hidden = self._batch.grow({branch: [token] for branch, token in last.items()})
            self._choose(requests, next_logits(self._batch.model, hidden))
            return
        steps = min(
            BURST, max(request.settings.max_new_tokens - len(request.written) for request in requests)
        )
        rows = self._batch.burst(last, steps)
        _check_finite(requests, [sum(log_prob for _, log_prob in row) for row in rows])
        for request, row in zip(requests, rows, strict=True):
            for token, log_prob in row:
                if request in self._running:
                    self._write(request, token, log_prob, None)

    def _choose(self, requests: list[Request], logits: Tensor) -> None:
        totals = logits.logsumexp(-1)
        _check_finite(requests, totals.tolist())
        rows = zip(requests, logits, logits.argmax(-1).tolist(), strict=True)
        tokens = [request.sampler.choose(row, likeliest) for request, row, likeliest in rows]
        log_probs = (logits[range(len(requests)), tokens] - totals).tolist()
        for request, row, token, log_prob in zip(requests, logits, tokens, log_probs, strict=True):
            first = not request.written and self._yes and self._no
            yes = (
                float((row[self._yes].logsumexp(0) - row[self._no].logsumexp(0)).sigmoid()) if first else None
            )
            self._write(request, token, log_prob, yes)

    def _write(self, request: Request, token: int, log_prob: float, yes: float | None) -> None:
        if token == self.end_token or len(request.written) + 1 == request.settings.max_new_tokens:
            self._finish(request)
        request.written.append(token)
        request.outbox.put(Token(token, log_prob, token == self.end_token, yes))

    def _remember(self, request: Request) -> None:
        if request.settings.max_new_tokens > 1:
            past = self._batch.past(self._running[request])
            self._pasts.put((request.scene.digest, past.ids), past)

    def _finish(self, request: Request) -> None:
        self._remember(request)
        self._batch.close(self._running.pop(request))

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


def _fits(requests: Sequence[Request]) -> bool:
    return len(requests) == 1 or (
        len(requests) <= MOST_ROWS
        and not any(request.alone for request in requests)
        and sum(request.room for request in requests) <= BRANCH_TOKENS
        and (
            len(scenes := {request.scene for request in requests}) == 1
            or sum(s.tokens for s in scenes) <= SCENE_TOKENS
        )
    )


def _check_finite(requests: Sequence[Request], values: Sequence[float]) -> None:
    if broken := [
        request for request, value in zip(requests, values, strict=True) if not math.isfinite(value)
    ]:
        raise _NotFiniteError(broken)
