"""Fine-tuning: the cross-entropy of the reference answers."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from drive_leo.errors import DriveLeoError
from drive_leo.training.objectives.objective import MicroBatch, Objective, Share
from drive_leo.training.planning.dealing import deal
from drive_leo.training.planning.plan import Step


class Supervised(Objective):
    def read(self, step: Step) -> Share:
        job = self.job
        try:
            hands = deal(step, self.processor, job.ranks, job.recipe.micro_batch_tokens)
        except DriveLeoError as error:
            return Share(problem=str(error))
        own, problem = hands[job.rank], None
        try:
            batches = [self.micro_batch(some, [each.read(self.processor) for each in some]) for some in own]
        except DriveLeoError as error:
            batches, problem = [self.micro_batch([], []) for _ in own], str(error)
        labels = sum(sequence.labels for hand in hands for batch in hand for sequence in batch)
        return Share(batches, labels, sum(len(group.questions) for group in step), problem)

    def share(self, read: Share, number: int) -> AbstractContextManager[Share]:
        return nullcontext(read)

    def token_losses(self, model: Any, batch: MicroBatch) -> Tensor:
        losses: Tensor = model(batch.row.to(self.loaded.model.device)).token_losses
        return losses[: len(batch.scenes)]
