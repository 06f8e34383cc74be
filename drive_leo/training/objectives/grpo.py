"""GRPO: draw a group of completions for each question, and make those that beat their group likelier.

Each step learns once from what it has just drawn, so the policy's ratio is 1 and its clip never binds.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from torch import Tensor, nn

from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Decoding
from drive_leo.inputs import Row, moved
from drive_leo.model.feature_cache import RecentFeatures
from drive_leo.progress import counted
from drive_leo.prompts.trees import Root
from drive_leo.training.failures import stop_together
from drive_leo.training.job import TrainingJob
from drive_leo.training.objectives import journal
from drive_leo.training.objectives.objective import MicroBatch, Objective, Share
from drive_leo.training.objectives.rewards import Rewards
from drive_leo.training.objectives.rollouts import Rollout, draw, marked
from drive_leo.training.objectives.trees import CompletionTurn, asked, completed
from drive_leo.training.planning.dealing import TrainingSequence, share_out
from drive_leo.training.planning.plan import Step
from drive_leo.training.run_folder import RunFolder


@dataclass(frozen=True)
class Prompts:
    """This rank's questions, which it both draws for and learns from. `questions` counts the whole step."""

    questions: int
    sequences: list[TrainingSequence] = field(default_factory=list)
    roots: list[Root] = field(default_factory=list)
    problem: str | None = None


class Grpo(Objective):
    def __init__(self, job: TrainingJob, loaded: LoadedModel, device: torch.device) -> None:
        super().__init__(job, loaded)
        self.rewards, self.journal = Rewards(job.recipe, str(device)), journal.Journal()
        self._samples = Path(job.recipe.output, journal.COMPLETIONS_NAME)
        trained = (each for each in loaded.model.parameters() if each.requires_grad and job.recipe.kl)
        self._start: dict[nn.Parameter, Tensor] = {each: each.detach().clone() for each in trained}
        self._divergence: list[Tensor] = []

    def read(self, step: Step) -> Prompts:
        questions = sum(len(group.questions) for group in step)
        try:
            hands = share_out([asked(group, self.processor) for group in step], self.job.ranks, sys.maxsize)
            own = [sequence for batch in hands[self.job.rank] for sequence in batch]
            return Prompts(questions, own, [each.read(self.processor) for each in own])
        except DriveLeoError as error:
            return Prompts(questions, problem=str(error))

    @contextmanager
    def share(self, read: Prompts, number: int) -> Iterator[Share]:
        model, stored = self.loaded.model, self.loaded.model.feature_cache
        # The frozen encoders see a frame once, for the completions and for the gradient.
        model.feature_cache = RecentFeatures(sys.maxsize, sys.maxsize, stored)
        try:
            rollouts = self._rolled_out(read, number)
            batches, own = self._batches(read, rollouts), [each for some in rollouts for each in some]
            tallies, counts = zip(*gather_object([(journal.tallied(own), len(batches))]), strict=True)
            step = journal.summed(tallies)
            # Under ZeRO the ranks must keep step, and the optimizer steps even with nothing to learn.
            batches += [self.micro_batch([], []) for _ in range(max(*counts, 1) - len(batches))]
            labels, self._divergence = int(step["length"][0]), []
            yield Share(batches, labels, read.questions)
        finally:
            model.feature_cache = stored
        if self.job.recipe.kl:
            step["kl"] = sum(gather_object([float(sum(self._divergence))])), labels
        self.journal.add(step)
        if self.job.rank == 0:
            journal.append_sample(self._samples, number, journal.sample(own))

    def _rolled_out(self, read: Prompts, number: int) -> list[list[Rollout]]:
        recipe, problem, rollouts = self.job.recipe, read.problem, []
        seed = hash((recipe.seed, number)) % 2**32
        decoding = Decoding(temperature=recipe.temperature, top_p=1.0, seed=seed, logprobs=0)
        self.loaded.model.eval()
        try:
            answers = draw(self.loaded, read.sequences, recipe.group_size, decoding)
            with RunFolder(recipe.output).rewarding():
                rollouts = marked(read.sequences, answers, recipe.group_size, self.rewards)
        except DriveLeoError as error:
            problem = f"At step {number}: {error}"
        stop_together(problem)
        return rollouts

    def _batches(self, read: Prompts, rollouts: Sequence[Sequence[Rollout]]) -> list[MicroBatch]:
        """A group with no signal has no gradient, unless from the KL term."""
        recipe = self.job.recipe
        sequences = [
            completed(
                sequence, (turn for each in some if each.has_signal or recipe.kl for turn in each.turns())
            )
            for sequence, some in zip(read.sequences, rollouts, strict=True)
        ]
        roots = {id(each.root): root for each, root in zip(read.sequences, read.roots, strict=True)}
        (hand,) = share_out([each for each in sequences if each.scored], 1, recipe.micro_batch_tokens)
        return [self.micro_batch(some, [roots[id(each.root)] for each in some]) for some in hand]

    def _log_probs(self, model: Any, row: Row, count: int) -> Tensor:
        """Of the first `count` labels, at the temperature that they were drawn at."""
        output, temperature = model(row), self.job.recipe.temperature
        if temperature == 1:
            losses: Tensor = output.token_losses
        else:
            losses = F.cross_entropy(output.logits / temperature, row.labels[row.labelled], reduction="none")
        return -losses[:count]

    @contextmanager
    def _as_it_started(self) -> Iterator[None]:
        """The KL term's reference is this model, with the starting values of whatever is trained."""
        current = {each: each.data for each in self._start}
        try:
            for each, start in self._start.items():
                each.data = self._start[each] = start.to(each.data)
            with torch.no_grad():
                yield
        finally:
            for each, data in current.items():
                each.data = data

    def token_losses(self, model: Any, batch: MicroBatch) -> Tensor:
        device, kl = self.loaded.model.device, self.job.recipe.kl
        turns = (turn for each in batch.sequences for turn in each.turns if isinstance(turn, CompletionTurn))
        weights = [(turn.advantage, turn.copies) for turn in turns for _ in turn.answer]
        advantages, copies = moved(torch.tensor(weights, dtype=torch.float32).view(-1, 2), device).T
        row = batch.row.to(device)
        if kl:
            with self._as_it_started():
                reference = self._log_probs(self.loaded.model, row, len(weights))
        log_probs = self._log_probs(model, row, len(weights))
        ratio = (log_probs - log_probs.detach()).exp()
        if not kl:
            return -ratio * advantages
        divergence = copies * ((reference - log_probs).exp() - (reference - log_probs) - 1)
        self._divergence.append(divergence.detach().sum())
        return ratio * (kl * divergence - advantages)

    def logs(self) -> dict[str, float]:
        logs, self.journal.unlogged = journal.means(self.journal.unlogged), {}
        return logs

    def dead_end(self) -> str | None:
        quiet = self.journal.quiet_steps
        if quiet < min(self.job.recipe.signal_patience, len(self.job.plan)):
            return None
        return f"No group has had a signal for {counted(quiet, 'step')}: {self.journal.why_quiet()}."

    def save(self, folder: Path) -> None:
        self.journal.save(folder)

    def start(self, checkpoint: Path | None) -> None:
        if checkpoint:
            self.journal = journal.Journal.of(checkpoint)
        if self.job.rank == 0:
            journal.keep_samples(self._samples, self.journal.steps)
