"""What a GRPO run shows of its rollouts: means for the log, and a few completions a step to read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from drive_leo.storage.files import check_version, read_json, write_bytes, write_json
from drive_leo.training.objectives.rollouts import Rollout

COMPLETIONS_NAME = "completions.jsonl"
JOURNAL_VERSION = 1
_STATE_NAME = "rollouts.json"
_FROM_EACH_END = 2

Tallies = dict[str, tuple[float, float]]
"""Sums, each with its count."""


def tallied(rollouts: Sequence[Rollout]) -> Tallies:
    completions = [each for rollout in rollouts for each in rollout.completions]
    values: dict[str, Sequence[float]] = {
        "reward": [each.reward for each in completions if each.reward is not None],
        "no_signal": [not rollout.has_signal for rollout in rollouts],
        "all_alike": [len(rollout.distinct()) == 1 for rollout in rollouts],
        # The mean surprise of what was drawn estimates the entropy, also for groups that are not run again.
        "entropy": [-token.log_prob for each in completions for token in each.answer.logprobs],
        "length": [len(each.answer.ids) for each in completions],
        "cut_short": [each.answer.cut_short for each in completions],
    }
    for name in dict.fromkeys(name for each in completions for name in each.marks):
        values[f"reward/{name}"] = [each.marks[name] for each in completions if name in each.marks]
    return {name: (sum(each), len(each)) for name, each in values.items()}


def summed(tallies: Sequence[Mapping[str, Sequence[float]]]) -> Tallies:
    whole: Tallies = {}
    for name, (total, count) in (item for each in tallies for item in each.items()):
        before = whole.get(name, (0, 0))
        whole[name] = before[0] + total, before[1] + count
    return whole


def means(tallies: Tallies) -> dict[str, float]:
    return {name: total / count for name, (total, count) in tallies.items() if count}


def sample(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """The best and worst completions of one question, which has a signal if any has."""
    rollout = max(rollouts, key=lambda each: each.has_signal)
    ranked = sorted(rollout.distinct(), key=lambda same: -same[0].advantage)
    del ranked[_FROM_EACH_END:-_FROM_EACH_END]
    scene, question_id = rollout.reference.key
    return {
        "scene": scene,
        "question_id": question_id,
        "question": rollout.reference.question,
        "references": rollout.reference.answers,
        "completions": [
            {
                "text": first.answer.written,
                "drawn": 1 + len(others),
                "rewards": first.marks,
                "advantage": round(first.advantage, 3),
                "cut_short": first.answer.cut_short,
            }
            for first, *others in ranked
        ],
    }


@dataclass
class Journal:
    """`quiet` tallies the latest `quiet_steps`, in which no group had a signal."""

    steps: int = 0
    unlogged: Tallies = field(default_factory=dict)
    quiet_steps: int = 0
    quiet: Tallies = field(default_factory=dict)

    def add(self, step: Tallies) -> None:
        self.steps += 1
        self.unlogged = summed([self.unlogged, step])
        if means(step)["no_signal"] == 1:
            self.quiet_steps, self.quiet = self.quiet_steps + 1, summed([self.quiet, step])
        else:
            self.quiet_steps, self.quiet = 0, {}

    def why_quiet(self) -> str:
        seen = means(self.quiet)
        if "reward" not in seen:
            return "no reward applied to their questions; choose other rewards"
        got = f"with a mean reward of {seen['reward']:.3g}"
        if seen["all_alike"] > 0.5:
            return (
                f"the model writes one answer to each question, {got}; if that is too low, raise temperature"
            )
        if seen["cut_short"] > 0.5:
            return f"most completions were cut short, {got}; raise model.max_new_tokens"
        return (
            f"a question's completions differ, but are all rewarded alike, {got}; if they are wrong, "
            "fine-tune first or give a reward with partial marks"
        )

    def save(self, folder: Path) -> None:
        write_json(folder / _STATE_NAME, {"version": JOURNAL_VERSION, **asdict(self)})

    @classmethod
    def of(cls, checkpoint: Path) -> "Journal":
        stored = read_json(checkpoint / _STATE_NAME)
        check_version(stored.pop("version"), JOURNAL_VERSION, checkpoint / _STATE_NAME)
        return cls(**stored)


def append_sample(path: Path, step: int, shown: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps({"version": JOURNAL_VERSION, "step": step, **shown}, ensure_ascii=False), file=file)


def keep_samples(path: Path, steps: int) -> None:
    """A step is a line, and those beyond the checkpoint are about to be drawn again."""
    if path.exists():
        write_bytes(path, b"".join(path.read_bytes().splitlines(keepends=True)[:steps]))
