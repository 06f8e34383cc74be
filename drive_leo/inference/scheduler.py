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
from drive_leo.inference.decoding import NOT_FINITE, Batch, Branch, EncodedScene, Past, Sampler, next_logits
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

Done = TypeVar("Done")


class Job:
    """One question. Its caller reads `tokens()`, and calls `leave()` when it wants no more."""

    def __init__(self, scene: EncodedScene, prompt: list[int], settings: Settings, follows: bool) -> None:
        self.scene, self.prompt, self.settings, self.follows = scene, prompt, settings, follows
        self.sampler = Sampler(scene, prompt, settings)
        self.written: list[int] = []
        self.outbox: queue.SimpleQueue[Token | Exception] = queue.SimpleQueue()
        self.alone = self._left = False
        self._abandoned = abandoned()

    @property
    def room(self) -> int:
        return len(self.prompt) + self.settings.max_new_tokens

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
    def __init__(self, jobs: list[Job]) -> None:
        super().__init__(NOT_FINITE)
        self.jobs = jobs


def _explained(error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):
        return DriveLeoError("The device ran out of memory; lower frames or max_tiles.")
    return DriveLeoError(NOT_FINITE) if isinstance(error, _NotFiniteError) else error


def _stopped() -> Exception:
    return DriveLeoError("The work was stopped, since its caller had gone.")


class Scheduler:
    """Each turn does the first that it can of: encode a scene, let a scene's questions in, and decode.

    Filling the batch first is what makes its steps worth their read of the weights. The thread ends when
    there is nothing to do, and with it everything that holds the model.
    """

    def __init__(
        self, new_batch: Callable[[], Batch], end_token: int, yes: list[int], no: list[int], past_bytes: float
    ) -> None:
        self._new_batch, self._end, self._yes, self._no = new_batch, end_token, yes, no
        self._batch = new_batch()
        self._pasts: Recent[tuple[str, tuple[int, ...]], Past] = Recent(past_bytes, 256)
        self._changed = threading.Condition()
        self._arrived: list[Job] = []
        self._tasks: deque[_Task] = deque()
        self._working = False
        # These two are the thread's alone.
        self._waiting: list[Job] = []
        self._running: dict[Job, Branch] = {}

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

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._arrived += jobs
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
        jobs = list(self._running)
        try:
            self._drop_gone()
            if self._tasks and len({job.scene for job in (*self._running, *self._waiting)}) < MOST_SCENES:
                self._do(self._tasks.popleft())
            elif jobs := self._admissible():
                self._admit(jobs)
            elif jobs := list(self._running):
                self._decode(jobs)
        except Exception as error:
            self._recover(error.jobs if isinstance(error, _NotFiniteError) else jobs, error)

    def _do(self, task: _Task) -> None:
        if task.result.set_running_or_notify_cancel():
            try:
                if task.abandoned.is_set():
                    raise _stopped()
                task.result.set_result(task.work())
            except Exception as error:
                task.result.set_exception(_explained(error))

    def _drop_gone(self) -> None:
        for job in [job for job in (*self._waiting, *self._running) if job.gone]:
            job.outbox.put(_stopped())
            if job in self._running:
                self._finish(job)
            else:
                self._waiting.remove(job)

    def _admissible(self) -> list[Job]:
        """The first scene's waiting questions, if all fit. Any batch then gives them the same first pass."""
        jobs: list[Job] = []
        for job in self._waiting:
            if job.scene is self._waiting[0].scene:
                if not _fits([*jobs, job]):
                    break
                jobs.append(job)
        return jobs if jobs and _fits([*self._running, *jobs]) else []

    def _admit(self, jobs: list[Job]) -> None:
        room, unread = sum(job.room for job in jobs), {}
        for job in jobs:
            path = job.prompt + job.written
            pasts = [
                past for (scene, _), past in self._pasts.items() if job.follows and scene == job.scene.digest
            ]
            past = max(pasts, key=lambda each: each.usable(path), default=None)
            known = past.usable(path) if past else 0
            self._running[job] = branch = self._batch.open(job.scene, room, past, known)
            self._waiting.remove(job)
            unread[branch] = path[known:]
        hidden = self._batch.grow(unread)
        for job in jobs:
            if job.scene.states:
                # An answer may come back as other tokens, and state cannot be wound back to here.
                self._remember(job)
        self._choose(jobs, next_logits(self._batch.model, hidden))

    def _decode(self, jobs: list[Job]) -> None:
        last = {self._running[job]: job.written[-1] for job in jobs}
        if not isinstance(self._batch, FixedBatch) or any(job.settings.temperature for job in jobs):
            hidden = self._batch.grow({branch: [token] for branch, token in last.items()})
            self._choose(jobs, next_logits(self._batch.model, hidden))
            return
        steps = min(BURST, max(job.settings.max_new_tokens - len(job.written) for job in jobs))
        rows = self._batch.burst(last, steps)
        _check_finite(jobs, [sum(log_prob for _, log_prob in row) for row in rows])
        for job, row in zip(jobs, rows, strict=True):
            for token, log_prob in row:
                if job in self._running:
                    self._write(job, token, log_prob, None)

    def _choose(self, jobs: list[Job], logits: Tensor) -> None:
        totals = logits.logsumexp(-1)
        _check_finite(jobs, totals.tolist())
        rows = zip(jobs, logits, logits.argmax(-1).tolist(), strict=True)
        tokens = [job.sampler.choose(row, likeliest) for job, row, likeliest in rows]
        log_probs = (logits[range(len(jobs)), tokens] - totals).tolist()
        for job, row, token, log_prob in zip(jobs, logits, tokens, log_probs, strict=True):
            first = not job.written and self._yes and self._no
            yes = (
                float((row[self._yes].logsumexp(0) - row[self._no].logsumexp(0)).sigmoid()) if first else None
            )
            self._write(job, token, log_prob, yes)

    def _write(self, job: Job, token: int, log_prob: float, yes: float | None) -> None:
        if token == self._end or len(job.written) + 1 == job.settings.max_new_tokens:
            self._finish(job)
        job.written.append(token)
        job.outbox.put(Token(token, log_prob, token == self._end, yes))

    def _remember(self, job: Job) -> None:
        if job.settings.max_new_tokens > 1:
            past = self._batch.past(self._running[job])
            self._pasts.put((job.scene.digest, past.ids), past)

    def _finish(self, job: Job) -> None:
        self._remember(job)
        self._batch.close(self._running.pop(job))

    def _recover(self, suspects: list[Job], error: Exception) -> None:
        """Start the batch afresh, with each suspect alone, so that only the one at fault fails."""
        together = {*self._running, *suspects}
        others = [job for job in self._waiting if job not in together]
        again = [job for job in (*self._running, *self._waiting) if job in together]
        self._running, self._batch = {}, self._new_batch()
        if len(together) == 1:
            together.pop().outbox.put(_explained(error))
            again = []
        else:
            notify(
                f"note: a batch failed ({first_line(error)[:120]}), so its questions are asked one at a time."
            )
            for job in suspects:
                job.alone = True
        self._waiting = again + others


def _fits(jobs: Sequence[Job]) -> bool:
    return len(jobs) == 1 or (
        len(jobs) <= MOST_ROWS
        and not any(job.alone for job in jobs)
        and sum(job.room for job in jobs) <= BRANCH_TOKENS
        and (len(scenes := {job.scene for job in jobs}) == 1 or sum(s.tokens for s in scenes) <= SCENE_TOKENS)
    )


def _check_finite(jobs: Sequence[Job], values: Sequence[float]) -> None:
    if broken := [job for job, value in zip(jobs, values, strict=True) if not math.isfinite(value)]:
        raise _NotFiniteError(broken)
