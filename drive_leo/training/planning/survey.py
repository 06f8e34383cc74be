"""Going through a job's data without a model: faults surface now, and not hours into the run."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

from drive_leo.model.encoders import VisionEncoder
from drive_leo.progress import counted, notify, track
from drive_leo.prompts.processor import Processor, RootPlan
from drive_leo.prompts.turns import Anchor
from drive_leo.scenes import Scene
from drive_leo.training.job import TrainingJob, uncollected
from drive_leo.training.objectives.rewards import check_rewards
from drive_leo.training.objectives.trees import asked, at_its_longest
from drive_leo.training.planning.dealing import (
    TrainingSequence,
    cost_of,
    naming,
    root_cost,
    share_out,
    tokenise,
)
from drive_leo.training.planning.plan import Group, Step, learnt
from drive_leo.training.reporting import check_reporting
from drive_leo.training.validation import check_metric, note_shared_frames

SAMPLE = 2500
"""A run of more questions than this is measured on about so many."""

Roots = dict[int, RootPlan]
"""Each scene's root, by the scene's `id()`, since two files may give their scenes the same names."""


def check_job(job: TrainingJob, processor: Processor) -> Roots:
    """Every check of a recipe and its data that is the same on any machine."""
    check_reporting(job.recipe.report_to)
    roots = check_data(job, processor)
    if resting := job.plan.resting:
        notify(
            f"note: so that guessing earns nothing, each epoch leaves out {counted(resting, 'question')} "
            "with a wording's commonest answer, in turns; even_answers=false asks them all."
        )
    note_shared_frames(job)
    check_metric(job)
    if job.recipe.rewards:
        check_rewards(job.recipe, job.scenes)
    return roots


@uncollected()
def check_data(job: TrainingJob, processor: Processor) -> Roots:
    """Every chosen frame has a readable header, and every question an answer and room in the context."""
    roots: Roots = {}
    # A first turn's mark-up and a follow-up's, with a thought's, are more than any one turn has.
    markup = sum(len(processor.turn(Anchor(), "?", "?", parent, "?")) for parent in (-1, 0))
    drawn = job.recipe.method == "grpo"
    scenes = [(each, drawn) for each in job.scenes] + [(each, False) for each in job.validation_scenes]
    for scene, is_drawn in track(scenes, "Checking the data", "scene"):
        with naming(scene):
            roots[id(scene)] = root = processor.plan(scene)
        room = processor.spec.context - len(root.ids) - is_drawn * processor.spec.max_new_tokens
        if not _plainly_sound(scene, room, markup):
            references = max(len(question.answers) for question in scene.questions)
            for epoch in range(max(references, 1)):
                (asked if is_drawn else tokenise)(Group(scene, tuple(learnt(scene)), {}, epoch), processor)
    return roots


def _plainly_sound(scene: Scene, room: int, markup: int) -> bool:
    """Most scenes need no tokenising to be sure of them, as no byte of a text makes over two tokens.

    A box may be in a frame that the model is not shown.
    """
    paths: dict[str | None, int] = {None: 0}
    for question in scene.questions:
        answers = "".join(question.answers)
        text = question.question + answers + (question.reasoning or "")
        try:
            most = markup + 2 * len(text.encode())
        except UnicodeEncodeError:
            return False
        paths[question.id] = paths[question.parent] + most
        if paths[question.id] > room or not answers.strip() or "<box" in text:
            return False
    return True


@uncollected()
def heaviest_steps(job: TrainingJob, processor: Processor, roots: Roots) -> list[Step]:
    """The first epoch's steps with the longest question, the most answer in a sequence, and the most in all.

    Text is weighed by its length, at four characters a token.
    """

    def weights(step: Step) -> tuple[float, int, float]:
        longest, answered, total = 0.0, 0, 0.0
        for group in step:
            root = root_cost(roots[id(group.scene)], processor)
            questions = [group.scene.questions[index] for index in group.questions]
            answers = [
                len(each.reasoning or "") + max(map(len, each.answers), default=0) for each in questions
            ]
            texts = [len(each.question) + answer for each, answer in zip(questions, answers, strict=True)]
            longest, answered = max(longest, root + max(texts) / 4), max(answered, sum(answers))
            total += root + sum(texts) / 4
        return longest, answered, total

    by_kind = zip(*(weights(job.plan[step]) for step in job.plan.first_epoch), strict=True)
    return [job.plan[each.index(max(each))] for each in by_kind]


def typical_steps(job: TrainingJob, count: int) -> list[Step]:
    """Evenly spaced through the first epoch, which is shuffled."""
    return [job.plan[len(job.plan.first_epoch) * number // count] for number in range(count)]


class Pictures(NamedTuple):
    """What the encoders are given: tiles, or frames that keep their shape. `area` is in tiles' worth."""

    number: int
    area: float

    @classmethod
    def of(cls, roots: Iterable[RootPlan], processor: Processor) -> Self:
        layout = processor.layout
        tokens = [each for root in roots for grid in root.grids for each in grid.tokens(layout)]
        return cls(
            len(tokens), sum(tokens) / layout.tokens_per_tile if layout.tokens_per_tile else len(tokens)
        )

    def tiles_for(self, encoder: VisionEncoder) -> float:
        """Most encoders stretch any picture to one square."""
        return self.area if encoder.kind.module else self.number


@dataclass
class Workload:
    """The whole run. `busiest_rank_tokens` sums each step's fullest rank, which sets the pace.

    It and `all_ranks_tokens` count as the token budget does. `attended` counts pairs of tokens.
    """

    questions: int = 0
    sequences: int = 0
    tokens: int = 0
    answer_tokens: int = 0
    tokens_unshared: int = 0
    busiest_rank_tokens: int = 0
    most_tokens_at_once: int = 0
    most_tiles_at_once: int = 0
    most_labels_at_once: int = 0
    most_sequences_at_once: int = 1
    all_ranks_tokens: int = 0
    pictures: int = 0
    picture_area: float = 0
    attended: int = 0
    most_area_at_once: float = 0
    most_root_tokens_at_once: int = 0


def measure_workload(
    job: TrainingJob, processor: Processor, heaviest: Iterable[Step] | None = None
) -> Workload:
    """Exact, unless a large run's `heaviest` steps are given. Then the totals are scaled from a sample."""
    if heaviest is None:
        return _measure(job.plan, job, processor)
    work = _measure(typical_steps(job, max(1, SAMPLE // job.recipe.batch_size)), job, processor)
    worst, scale = _measure(heaviest, job, processor), job.plan.questions / work.questions
    for name in (each.name for each in fields(work)):
        found = getattr(work, name)
        setattr(work, name, max(found, getattr(worst, name)) if "at_once" in name else round(found * scale))
    return work


def _planned(group: Group, job: TrainingJob, processor: Processor) -> TrainingSequence:
    if job.recipe.method == "grpo":
        return at_its_longest(group, processor, job.recipe.group_size)
    return tokenise(group, processor)


def _measure(steps: Iterable[Step], job: TrainingJob, processor: Processor) -> Workload:
    work = Workload()
    for step in track(steps, "Planning", "step"):
        sequences = [_planned(group, job, processor) for group in step]
        hands = share_out(sequences, job.ranks, job.recipe.micro_batch_tokens)
        work.questions += sum(len(group.questions) for group in step)
        # A rank holds its roots for a whole step of GRPO.
        held = sorted((len(each.root.ids) for each in sequences), reverse=True)[: -(-len(step) // job.ranks)]
        work.most_root_tokens_at_once = max(work.most_root_tokens_at_once, sum(held))
        work.busiest_rank_tokens += max(sum(map(cost_of, hand)) for hand in hands)
        for batch in (batch for hand in hands for batch in hand):
            tokens, labels = sum(each.tokens for each in batch), sum(each.labels for each in batch)
            pictures = Pictures.of((each.root for each in batch), processor)
            work.sequences += len(batch)
            work.tokens += tokens
            work.answer_tokens += labels
            work.pictures += pictures.number
            work.picture_area += pictures.area
            work.all_ranks_tokens += cost_of(batch)
            work.most_tokens_at_once = max(work.most_tokens_at_once, tokens)
            work.most_labels_at_once = max(work.most_labels_at_once, labels)
            work.most_tiles_at_once = max(work.most_tiles_at_once, pictures.number)
            work.most_area_at_once = max(work.most_area_at_once, pictures.area)
            work.most_sequences_at_once = max(work.most_sequences_at_once, len(batch))
            for each in batch:
                root = len(each.root.ids)
                work.tokens_unshared += sum(root + len(each.known[q]) for q in each.scored)
                work.attended += root * (each.tokens - root // 2)
    return work
