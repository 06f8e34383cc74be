"""One rank's share of each step, read ahead while the model computes."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.inputs import Row as TypedRow
from drive_leo.prompts.processor import Processor
from drive_leo.prompts.trees import Tree, pack
from drive_leo.training.planning.dealing import MicroBatch, deal, naming
from drive_leo.training.planning.plan import Step, StepPlan

STEPS_AHEAD = 2


@dataclass(frozen=True)
class Row:
    """A micro-batch. `scenes` names the scene of each label that counts; any later ones are padding."""

    inputs: dict[str, Any]
    scenes: list[str]

    @cached_property
    def typed(self) -> TypedRow:
        """What the model takes. It is made on the host, so that no GPU stops to find the labels."""
        return TypedRow.of(**self.inputs)


@dataclass(frozen=True)
class Share:
    """`labels` and `questions` count the whole step.

    A `problem` of this rank's alone comes with blank rows, so that it keeps step until all can stop.
    """

    rows: list[Row] = field(default_factory=list)
    labels: int = 0
    questions: int = 0
    problem: str | None = None


@dataclass(frozen=True)
class ShareLoader:
    plan: StepPlan
    processor: Processor
    rank: int
    ranks: int
    budget: int
    start: int = 0

    def __len__(self) -> int:
        return len(self.plan) - self.start

    def __iter__(self) -> Iterator[dict[str, Share]]:
        # Threads, because a scheduler's SIGTERM would kill worker processes before the save.
        with ThreadPoolExecutor(STEPS_AHEAD) as pool:
            waiting: deque[Future[Share]] = deque()
            for step in range(self.start, len(self.plan)):
                waiting.append(pool.submit(self.share, self.plan[step]))
                if len(waiting) > STEPS_AHEAD:
                    yield {"share": waiting.popleft().result()}
            for future in waiting:
                yield {"share": future.result()}

    def starting_at(self, step: int) -> "ShareLoader":
        return replace(self, start=step)

    def share(self, step: Step) -> Share:
        try:
            hands = deal(step, self.processor, self.ranks, self.budget)
        except DriveLeoError as error:
            return Share(problem=str(error))
        try:
            rows, problem = [self._row(batch) for batch in hands[self.rank]], None
        except DriveLeoError as error:
            rows, problem = [self._row([]) for _ in hands[self.rank]], str(error)
        labels = sum(sequence.labels for hand in hands for batch in hand for sequence in batch)
        return Share(rows, labels, sum(len(group.questions) for group in step), problem)

    def _row(self, batch: MicroBatch) -> Row:
        trees = []
        for sequence in batch:
            with naming(sequence.scene):
                trees.append(Tree(self.processor.root(sequence.root), sequence.turns))
        if not any(len(tree.root.tiles) for tree in trees):
            # Every module must run on every rank, and every trained weight must get a gradient.
            trees.append(Tree(self.processor.blank_root(), [self.processor.turn("", "?", "")]))
        return Row(pack(trees), [sequence.scene.id for sequence in batch for _ in range(sequence.labels)])
