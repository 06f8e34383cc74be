"""GRPO's sequence: the frames, then each question, then each of its distinct completions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from drive_leo.inference.interface import Exchange
from drive_leo.prompts.processor import Processor
from drive_leo.prompts.trees import Turn
from drive_leo.scenes import Scene
from drive_leo.training.planning.dealing import TrainingSequence, naming, reference_answer, root_cost
from drive_leo.training.planning.plan import Group


@dataclass(frozen=True, kw_only=True)
class CompletionTurn(Turn):
    """It stands for `copies` equal completions of its parent, and `advantage` is the sum of theirs."""

    copies: int = 1
    advantage: float = 0.0


def history_of(scene: Scene, index: int) -> tuple[Exchange, ...]:
    """A follow-up comes after its ancestors' reference answers, as it does in fine-tuning."""
    by_id, history = {each.id: each for each in scene.questions}, []
    question = scene.questions[index]
    while question.parent is not None:
        question = by_id[question.parent]
        history.append((question.question, reference_answer(question, 0)))
    return tuple(reversed(history))


def asked(group: Group, processor: Processor) -> TrainingSequence:
    """With the prompts that the engine will read, and no answers."""
    scene, known = group.scene, {}
    with naming(scene):
        root = processor.plan(scene)
        for index in group.questions:
            question = scene.questions[index].question
            prompt = processor.prompt(root.anchor, question, history_of(scene, index))
            processor.check_fit(len(root.ids), len(prompt), processor.spec.max_new_tokens, question)
            known[index] = Turn(prompt, ())
    return TrainingSequence(scene, root, root_cost(root, processor), known, group.questions)


def completed(sequence: TrainingSequence, completions: Iterable[CompletionTurn]) -> TrainingSequence:
    """Only the completions are scored. A question that has none drops out."""
    added = dict(enumerate(completions, len(sequence.scene.questions)))
    return replace(sequence, known={**sequence.known, **added}, scored=tuple(added))


def at_its_longest(group: Group, processor: Processor, group_size: int) -> TrainingSequence:
    """For planning: as if no two completions were alike, and all ran to their limit."""
    sequence = asked(group, processor)

    def longest(index: int) -> Sequence[int]:
        return range(processor.answer_budget(len(sequence.root.ids) + len(sequence.known[index])))

    turns = (
        CompletionTurn((), longest(index), index) for index in group.questions for _ in range(group_size)
    )
    return completed(sequence, turns)
