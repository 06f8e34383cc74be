"""A plan's steps, read ahead while the model computes."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from drive_leo.training.planning.plan import Step, StepPlan

STEPS_AHEAD = 2


@dataclass(frozen=True)
class StepLoader:
    plan: StepPlan
    read: Callable[[Step], Any]
    start: int = 0

    def __len__(self) -> int:
        return len(self.plan) - self.start

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Threads, because a scheduler's SIGTERM would kill worker processes before the save.
        with ThreadPoolExecutor(STEPS_AHEAD) as pool:
            waiting: deque[Future[Any]] = deque()
            for step in range(self.start, len(self.plan)):
                waiting.append(pool.submit(self.read, self.plan[step]))
                if len(waiting) > STEPS_AHEAD:
                    yield {"read": waiting.popleft().result()}
            for future in waiting:
                yield {"read": future.result()}
