"""What the trainer asks of an objective: a rank's share of each step, and a loss for each token of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.inputs import Row
from drive_leo.prompts.trees import Root, Tree, Turn, row_of
from drive_leo.training.job import TrainingJob
from drive_leo.training.planning.dealing import TrainingSequence
from drive_leo.training.planning.plan import Step


@dataclass(frozen=True)
class MicroBatch:
    """Labels beyond those of `sequences` are padding."""

    row: Row
    sequences: Sequence[TrainingSequence]

    @property
    def scenes(self) -> list[str]:
        """The scene of each label that counts."""
        return [each.scene.id for each in self.sequences for _ in range(each.labels)]


@dataclass(frozen=True)
class Share:
    """`labels`, by which the losses are divided, and `questions` count the whole step.

    A `problem` of this rank's alone comes with blank batches, so that it keeps step until all can stop.
    """

    batches: list[MicroBatch] = field(default_factory=list)
    labels: int = 0
    questions: int = 0
    problem: str | None = None


class Objective(ABC):
    def __init__(self, job: TrainingJob, loaded: LoadedModel) -> None:
        self.job, self.loaded, self.processor = job, loaded, loaded.processor

    @abstractmethod
    def read(self, step: Step) -> Any:
        """What can be made ready without the weights. It runs ahead of the step, in another thread."""

    @abstractmethod
    def share(self, read: Any, number: int) -> AbstractContextManager[Share]:
        """For the length of step `number`, which counts from 1. Every rank enters it."""

    @abstractmethod
    def token_losses(self, model: Any, batch: MicroBatch) -> Tensor:
        """One for each of `batch.scenes`. `model` is wrapped for the ranks."""

    def logs(self) -> dict[str, float]:
        """Means since the last call."""
        return {}

    def dead_end(self) -> str | None:
        """Why going on would teach nothing, if so. All ranks say the same."""
        return None

    def save(self, folder: Path) -> None:  # noqa: B027
        """Add to a checkpoint what `start` needs."""

    def start(self, checkpoint: Path | None) -> None:  # noqa: B027
        """Before the first step."""

    def micro_batch(self, sequences: Sequence[TrainingSequence], roots: Sequence[Root]) -> MicroBatch:
        trees = [Tree(root, each.turns) for root, each in zip(roots, sequences, strict=True)]
        if not any(len(root.tiles) for root in roots):
            # Every module must run on every rank, and every trained weight must get a gradient.
            end = [self.processor.chat.end_token]
            trees.append(Tree(self.processor.blank_root(), [Turn(end, end)]))
        return MicroBatch(row_of(trees), sequences)
