"""Metrics as rewards, and a group's rewards as advantages."""

import statistics
from collections.abc import Mapping, Sequence

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.references import Reference, scene_references
from drive_leo.evaluation.judges.loading import load_judge
from drive_leo.evaluation.marking import mark_answers
from drive_leo.evaluation.metrics.metric import Metric
from drive_leo.evaluation.metrics.registry import METRICS, find_metric
from drive_leo.progress import notify
from drive_leo.scenes import Scene
from drive_leo.training.planning.plan import learnt
from drive_leo.training.recipe import Recipe

Marks = dict[str, float]
"""Of one completion, by reward, on each metric's own scale. One that does not apply is left out."""

_STEADYING = 1e-4
_CHECKED_SCENES = 200


def reward_metrics(recipe: Recipe) -> dict[str, Metric]:
    metrics = {}
    for name in recipe.rewards:
        try:
            metrics[name] = find_metric(name)
        except DriveLeoError as error:
            raise DriveLeoError(f"rewards={name}: {error} A weight is written NAME=0.5.") from None
        if not metrics[name].marks_one_answer:
            able = ", ".join(key for key, each in METRICS.items() if each.marks_one_answer)
            raise DriveLeoError(
                f"rewards={name} scores a whole set of answers, and a reward marks one; choose from {able}, "
                "or give FILE.py:FUNCTION."
            )
    return metrics


class Rewards:
    def __init__(self, recipe: Recipe, device: str) -> None:
        self.metrics = metrics = reward_metrics(recipe)
        self._weights = {
            name: -weight if metrics[name].lower_is_better else weight
            for name, weight in recipe.rewards.items()
        }
        judged = any(each.judged for each in metrics.values())
        self._judge = load_judge(recipe.judge, device) if judged else None

    def mark(self, answers: Sequence[tuple[Reference, str]]) -> list[Marks]:
        marks: list[Marks] = [{} for _ in answers]
        for name, metric in self.metrics.items():
            for own, mark in zip(marks, mark_answers(metric, answers, self._judge), strict=True):
                if mark is not None:
                    own[name] = mark
        return marks

    def total(self, marks: Mapping[str, float]) -> float | None:
        """Higher is better. None where no reward applies."""
        return sum(self._weights[name] * mark for name, mark in marks.items()) if marks else None


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Each reward's distance from its group's mean, in deviations. All are 0 if it has no signal."""
    given = [each for each in rewards if each is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(given), statistics.stdev(given)
    return [0.0 if each is None else (each - mean) / (deviation + _STEADYING) for each in rewards]


def check_rewards(recipe: Recipe, scenes: Sequence[Scene]) -> None:
    """Mark some reference answers now, so that a reward that cannot be had costs no training."""
    rewards, references = Rewards(recipe, "cpu"), []
    for scene in scenes[:: -(-len(scenes) // _CHECKED_SCENES)]:
        every = scene_references([scene])
        references += [every[index] for index in learnt(scene)]
    # A judge is slow, and a user's function may be, so those are tried on one question.
    if any(each.judged or each.source for each in rewards.metrics.values()):
        rewards.mark([(each, each.answers[0]) for each in references if each.answers][:1])
        return
    marks = rewards.mark([(each, next(iter(each.answers), "")) for each in references])
    if idle := [name for name in recipe.rewards if not any(name in own for own in marks)]:
        if len(scenes) <= _CHECKED_SCENES or not any(marks):
            raise DriveLeoError(
                f"rewards={idle[0]} applies to none of {len(marks):,} questions of the data, such as "
                f"{references[0].question[:60]!r}; give them answers of its kind, or choose another."
            )
        notify(f"note: rewards={idle[0]} applies to none of the {len(marks):,} questions that were tried.")
    if unmarked := [each for each, own in zip(references, marks, strict=True) if not own]:
        notify(
            f"note: no reward applies to {len(unmarked):,} of {len(marks):,} questions, such as "
            f"{unmarked[0].question[:60]!r}, so those teach nothing."
        )
