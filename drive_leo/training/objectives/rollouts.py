"""Drawing each question's completions from the weights in training, and marking them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.evaluation.answers.references import Reference, scene_references
from drive_leo.inference.interface import Answer, Decoding, Query
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.training.objectives.rewards import Marks, Rewards, advantages
from drive_leo.training.objectives.trees import CompletionTurn, history_of
from drive_leo.training.planning.dealing import TrainingSequence


@dataclass(frozen=True)
class Completion:
    answer: Answer
    marks: Marks
    reward: float | None
    advantage: float


@dataclass(frozen=True)
class Rollout:
    """One question's group of completions. `index` is its place in its scene."""

    index: int
    reference: Reference
    completions: list[Completion]

    @property
    def has_signal(self) -> bool:
        return any(each.advantage for each in self.completions)

    def distinct(self) -> list[list[Completion]]:
        """Those with the same tokens, together."""
        alike: dict[tuple[int, ...], list[Completion]] = {}
        for each in self.completions:
            alike.setdefault(tuple(each.answer.ids), []).append(each)
        return list(alike.values())

    def turns(self) -> Iterator[CompletionTurn]:
        for same in self.distinct():
            advantage = sum(each.advantage for each in same)
            yield CompletionTurn((), same[0].answer.ids, self.index, copies=len(same), advantage=advantage)


def draw(
    loaded: LoadedModel, sequences: Sequence[TrainingSequence], group_size: int, decoding: Decoding
) -> list[Answer]:
    """Sequence by sequence, question by question, with boxes in pixels, as the references have them.

    The engine ends here, since what it remembers belongs to this step's weights.
    """
    engine, answers = SceneEngine(loaded, "the model in training"), []
    for start in range(0, len(sequences), engine.concurrency):
        some, asked = sequences[start : start + engine.concurrency], []
        for each in some:
            queries = [
                Query(each.scene.questions[index].question, history_of(each.scene, index), draw=number)
                for index in each.scored
                for number in range(group_size)
            ]
            asked.append((engine.encode(each.scene), queries))
        for each, drawn in zip(some, engine.answer_all(asked, decoding), strict=True):
            in_pixels = partial(loaded.processor.in_pixels, each.root.anchor)
            answers += [replace(answer, written=in_pixels(answer.written)) for answer in drawn]
    return answers


def marked(
    sequences: Sequence[TrainingSequence], answers: Sequence[Answer], group_size: int, rewards: Rewards
) -> list[list[Rollout]]:
    """Each sequence's rollouts, from what `draw` gave. Equal texts in a group are marked once."""
    remaining, groups = iter(answers), []
    for sequence in sequences:
        references = scene_references([sequence.scene])
        groups += [
            (index, references[index], list(islice(remaining, group_size))) for index in sequence.scored
        ]
    texts = {
        (number, each.written): (reference, each.written)
        for number, (_, reference, drawn) in enumerate(groups)
        for each in drawn
    }
    marks = dict(zip(texts, rewards.mark(list(texts.values())), strict=True))
    rollouts = []
    for number, (index, reference, drawn) in enumerate(groups):
        own = [marks[number, each.written] for each in drawn]
        totals = list(map(rewards.total, own))
        rollouts.append(
            Rollout(index, reference, list(map(Completion, drawn, own, totals, advantages(totals))))
        )
    in_order = iter(rollouts)
    return [list(islice(in_order, len(sequence.scored))) for sequence in sequences]
