"""Turning a planned step into sequences, and dealing those to ranks and micro-batches by tokens.

However a group is cut, each question keeps its path: an ancestor that is left behind comes along unscored.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from drive_leo.errors import DriveLeoError
from drive_leo.prompts.processor import Processor, RootPlan
from drive_leo.prompts.trees import Root, Turn
from drive_leo.scenes import Question, Scene
from drive_leo.spec import NO_PARENT
from drive_leo.training.planning.plan import Group, Step

UNPROMPTED_TILE_COST = 256
"""What a tile weighs in the token budget where it takes no prompt tokens, since encoding it is not free."""


@contextmanager
def naming(scene: Scene) -> Iterator[None]:
    try:
        yield
    except DriveLeoError as error:
        raise DriveLeoError(f"Scene {scene.id!r}: {error}") from None


@dataclass(frozen=True)
class TrainingSequence:
    """One tree. `known` holds turns by their index in the scene, and so do their parents."""

    scene: Scene
    root: RootPlan
    root_cost: int
    known: Mapping[int, Turn]
    scored: tuple[int, ...]

    @cached_property
    def turns(self) -> list[Turn]:
        """The scored turns and their ancestors, with parents numbered within this list."""
        needed: set[int] = set()
        for question in self.scored:
            while question != NO_PARENT and question not in needed:
                needed.add(question)
                question = self.known[question].parent
        places = {question: place for place, question in enumerate(sorted(needed))}
        return [
            replace(
                self.known[q], parent=places.get(self.known[q].parent, NO_PARENT), scored=q in self.scored
            )
            for q in places
        ]

    @property
    def tokens(self) -> int:
        return len(self.root.ids) + sum(map(len, self.turns))

    @cached_property
    def cost(self) -> int:
        return self.root_cost + sum(map(len, self.turns))

    @property
    def labels(self) -> int:
        return sum(len(self.known[question].answer) for question in self.scored)

    def read(self, processor: Processor) -> Root:
        """With its frames' pixels."""
        with naming(self.scene):
            return processor.root(self.root)

    def halves(self) -> list["TrainingSequence"]:
        middle = len(self.scored) // 2
        return [replace(self, scored=part) for part in (self.scored[:middle], self.scored[middle:])]


Hand = list[list[TrainingSequence]]
"""A rank's micro-batches."""


def reference_answer(question: Question, epoch: int) -> str:
    """Several references take turns."""
    answers = [answer for answer in question.answers if answer.strip()]
    if not answers:
        raise DriveLeoError(f"question {question.id!r} has no answer to learn; add one or remove it.")
    return answers[epoch % len(answers)]


def tokenise(group: Group, processor: Processor) -> TrainingSequence:
    """Refuses a question with no answer, or one whose own path overruns the context."""
    scene = group.scene
    index_of = {question.id: index for index, question in enumerate(scene.questions)}

    def parent_of(index: int) -> int:
        return group.drawn.get(index, index_of.get(scene.questions[index].parent or "", NO_PARENT))

    needed = set(group.questions)
    for index in range(max(needed), -1, -1):
        if index in needed:
            needed.add(parent_of(index))
    with naming(scene):
        root = processor.plan(scene)
        known: dict[int, Turn] = {}
        path_tokens = {NO_PARENT: 0}
        for index in sorted(needed - {NO_PARENT}):
            question = scene.questions[index]
            answer = reference_answer(question, group.epoch)
            turn = processor.turn(
                root.anchor, question.question, answer, parent_of(index), question.reasoning
            )
            if (
                index in group.drawn
                and len(root.ids) + path_tokens[turn.parent] + len(turn) > processor.spec.context
            ):
                # A made-up conversation that has filled the context starts again from the root.
                turn = processor.turn(root.anchor, question.question, answer, reasoning=question.reasoning)
            prompt = path_tokens[turn.parent] + len(turn.question)
            processor.check_fit(len(root.ids), prompt, len(turn.answer), question.question)
            known[index], path_tokens[index] = turn, prompt + len(turn.answer)
    return TrainingSequence(scene, root, root_cost(root, processor), known, group.questions)


def root_cost(root: RootPlan, processor: Processor) -> int:
    return len(root.ids) + (0 if processor.layout.tokens_per_tile else root.tiles * UNPROMPTED_TILE_COST)


def _within(sequence: TrainingSequence, budget: int) -> list[TrainingSequence]:
    if sequence.cost <= budget or len(sequence.scored) == 1:
        return [sequence]
    return [part for half in sequence.halves() for part in _within(half, budget)]


def deal(step: Step, processor: Processor, ranks: int, budget: int) -> list[Hand]:
    return share_out([tokenise(group, processor) for group in step], ranks, budget)


def share_out(whole: Sequence[TrainingSequence], ranks: int, budget: int) -> list[Hand]:
    """All ranks get as many micro-batches, some empty, since ZeRO needs them to keep step."""
    sequences = [part for sequence in whole for part in _within(sequence, budget)]
    while 0 < len(sequences) < ranks:
        fullest = max(range(len(sequences)), key=lambda index: len(sequences[index].scored))
        if len(sequences[fullest].scored) == 1:
            break
        sequences += sequences.pop(fullest).halves()

    hands: list[Hand] = [[] for _ in range(ranks)]
    for sequence in sorted(sequences, key=lambda each: -each.cost):
        hand = min(hands, key=lambda batches: sum(map(cost_of, batches)))
        room = next((batch for batch in hand if cost_of(batch) + sequence.cost <= budget), None)
        if room is None:
            hand.append([sequence])
        else:
            room.append(sequence)
    most = max(map(len, hands))
    return [hand + [[] for _ in range(most - len(hand))] for hand in hands]


def cost_of(batch: Sequence[TrainingSequence]) -> int:
    return sum(sequence.cost for sequence in batch)
