"""Going through a job's data without a model: faults surface now, and not hours into the run."""

from dataclasses import dataclass

from drive_leo.progress import track
from drive_leo.prompts.processor import Processor
from drive_leo.training.dealing import cost_of, deal, tokenise
from drive_leo.training.job import Job
from drive_leo.training.plan import Group


def check_data(job: Job, processor: Processor) -> None:
    """Every chosen frame has a readable header, and every question an answer and room in the context."""
    for scene in track([*job.scenes, *job.validation_scenes], "Checking the data", "scene"):
        references = max(len(question.answers) for question in scene.questions)
        for epoch in range(max(references, 1)):
            tokenise(Group(scene, tuple(range(len(scene.questions))), {}, epoch), processor)


@dataclass
class Workload:
    """The whole run. `busiest_rank_tokens` sums each step's fullest rank, which sets the pace."""

    questions: int = 0
    sequences: int = 0
    tokens: int = 0
    answer_tokens: int = 0
    tokens_unshared: int = 0
    busiest_rank_tokens: int = 0
    most_tokens_at_once: int = 0
    most_tiles_at_once: int = 0
    most_labels_at_once: int = 0


def measure_workload(job: Job, processor: Processor) -> Workload:
    work = Workload()
    for step in track(job.plan, "Planning", "step"):
        hands = deal(step, processor, job.ranks, job.recipe.micro_batch_tokens)
        work.busiest_rank_tokens += max(sum(map(cost_of, hand)) for hand in hands)
        for batch in (batch for hand in hands for batch in hand):
            tokens, labels = sum(each.tokens for each in batch), sum(each.labels for each in batch)
            work.sequences += len(batch)
            work.tokens += tokens
            work.answer_tokens += labels
            work.most_tokens_at_once = max(work.most_tokens_at_once, tokens)
            work.most_labels_at_once = max(work.most_labels_at_once, labels)
            work.most_tiles_at_once = max(work.most_tiles_at_once, sum(each.root.tiles for each in batch))
            for each in batch:
                work.questions += len(each.scored)
                work.tokens_unshared += sum(len(each.root.ids) + len(each.known[q]) for q in each.scored)
    return work
