"""Each kind of metric, as a reward."""

import pytest

from drive_leo.evaluation.answers.references import scene_references
from drive_leo.scenes import Question, Scene
from drive_leo.training.objectives.rewards import Rewards, advantages
from drive_leo.training.recipe import load_recipe

PATH = "(2, 0), (4, 0), (6, 0), (8, 0), (10, 0), (12, 0)"
BOX = "<box>[10, 20, 50, 60]</box>"


def totals(scenes, question, reference, answers, **settings):
    rewards = Rewards(load_recipe("grpo-small", {"data": "x", **settings}), "cpu")
    (item,) = scene_references([Scene("a", scenes[0].frames[:1], (Question("0", question, (reference,)),))])
    return list(map(rewards.total, rewards.mark([(item, each) for each in answers])))


@pytest.mark.parametrize(
    ("reward", "question", "reference", "best", "worse"),
    [
        ("choice", "Is it red?", "Yes", "<think>No?</think>Yes.", ["No", "Blue", "", "<think>Yes"]),
        ("number", "How many cars?", "3", "Three cars.", ["4", "Some"]),
        ("box", "Where is the van?", BOX, BOX, [BOX.replace("10", "45"), "Ahead"]),
        ("l2", "Where next?", PATH, PATH, [PATH.replace("12", "13"), "Ahead", "(2, 0)"]),
        ("format", "Why?", "Fog", "<think>Hm</think>Rain", ["Rain", "<think>Hm", "<think>Hm</think>"]),
    ],
)
def test_a_wrong_or_unreadable_answer_earns_less(scenes, reward, question, reference, best, worse):
    first, *others = totals(scenes, question, reference, [best, *worse], rewards=reward)
    assert first > max(others)


def test_weights_add_up_and_a_judge_rewards_its_verdicts(scenes, judge_folder):
    answers = ["<think>Hm</think>Yes", "Yes", "<think>Hm</think>No"]
    asked = scenes, "Is it red?", "Yes", answers
    assert totals(*asked, rewards="choice,format=0.25,l2") == [1.25, 1, 0.25]
    reasoned, plain, _ = totals(*asked, rewards="lingo_judge", judge=judge_folder)
    assert reasoned == plain in (0, 1)


def test_a_reward_that_does_not_apply_is_left_out_of_its_group():
    assert advantages([1, None, 0]) == pytest.approx([0.707, 0, -0.707], abs=1e-3)
    assert advantages([0.1, 0.1, 0.1]) == advantages([None, 3, None]) == [0, 0, 0]
