"""One rank's share of each step, read ahead while the model computes."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from drive_leo.errors import DriveLeoError
from drive_leo.inputs import Row
from drive_leo.prompts.processor import Processor
from drive_leo.prompts.trees import Tree, Turn, row_of
from drive_leo.training.job import TrainingJob
from drive_leo.training.planning.dealing import TrainingSequence, deal, naming
from drive_leo.training.planning.plan import Step, StepPlan

STEPS_AHEAD = 2


@dataclass(frozen=True)
class MicroBatch:
    """`scenes` names the scene of each label that counts; any later ones are padding."""

    row: Row
    scenes: list[str]


@dataclass(frozen=True)
class Share:
    """`labels` and `questions` count the whole step.

    A `problem` of this rank's alone comes with blank batches, so that it keeps step until all can stop.
    """

    batches: list[MicroBatch] = field(default_factory=list)
    labels: int = 0
    questions: int = 0
    problem: str | None = None


@dataclass(frozen=True)
class ShareLoader:
    job: TrainingJob
    plan: StepPlan
    processor: Processor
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

    def share(self, step: Step) -> Share:
        try:
            hands = deal(step, self.processor, self.job.ranks, self.job.recipe.micro_batch_tokens)
        except DriveLeoError as error:
            return Share(problem=str(error))
        try:
            batches, problem = [self._batch(each) for each in hands[self.job.rank]], None
        except DriveLeoError as error:
            batches, problem = [self._batch([]) for _ in hands[self.job.rank]], str(error)
        labels = sum(sequence.labels for hand in hands for batch in hand for sequence in batch)
        return Share(batches, labels, sum(len(group.questions) for group in step), problem)

    def _batch(self, sequences: list[TrainingSequence]) -> MicroBatch:
        trees = []
        for sequence in sequences:
            with naming(sequence.scene):
                trees.append(Tree(self.processor.root(sequence.root), sequence.turns))
        if not any(len(tree.root.tiles) for tree in trees):
            # Every module must run on every rank, and every trained weight must get a gradient.
            end = [self.processor.chat.end_token]
            trees.append(Tree(self.processor.blank_root(), [Turn(end, end)]))
        return MicroBatch(row_of(trees), [each.scene.id for each in sequences for _ in range(each.labels)])
