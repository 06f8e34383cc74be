from collections import Counter
from dataclasses import replace

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Question, Scene, write_scenes
from drive_leo.training.job import prepare_job
from drive_leo.training.launch import train
from drive_leo.training.planning.plan import StepPlan
from drive_leo.training.recipe import load_recipe
from tests.training.helpers import logged

BASE = load_recipe("lingoqa-small", {"data": "unused", "epochs": 1, "even_answers": True})
RED, SIDE, CARS = "Is the light red?", "Is the van on the left or right?", "How many cars are there?"


def scenes_of(counts):
    """A scene for each question, from how often each wording has each answer."""
    pairs = [pair for pair, count in counts.items() for _ in range(count)]
    return [Scene(f"s{n}", (), (Question("q", asked, (answer,)),)) for n, (asked, answer) in enumerate(pairs)]


def plan_of(scenes, weight=1.0, **changes):
    return StepPlan([(scenes, weight)], BASE.model_copy(update=changes))


def asked(plan, epoch=0):
    groups = (group for step in plan for group in step if group.epoch == epoch)
    return [(group.scene.id, group.scene.questions[index]) for group in groups for index in group.questions]


def tally(plan, epoch=0):
    return Counter((each.question, each.answers[0]) for _, each in asked(plan, epoch))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({(RED, "No."): 12, (RED, "Yes."): 4, (SIDE, "Left."): 3, (SIDE, "Right."): 7}, [4, 4, 3, 3]),
        ({(RED, "No."): 100, (RED, "Yes."): 3}, [20, 3]),
        ({(CARS, "0"): 20, (CARS, "1"): 8, (CARS, "2"): 3, (CARS, "7"): 1}, [8, 8, 3, 1]),
        ({(RED, "No."): 20, (RED, "Yes."): 2}, [20, 2]),
        ({("What are you doing?", "Driving on."): 20, ("What are you doing?", "Braking."): 4}, [20, 4]),
    ],
    ids=["each wording", "a fifth at least", "only the commonest", "too rare a rival", "an open question"],
)
def test_the_commonest_answer_is_asked_as_often_as_the_next(given, expected):
    plan = plan_of(scenes_of(given), epochs=3)
    assert [[tally(plan, epoch)[pair] for pair in given] for epoch in range(3)] == [expected] * 3
    assert (plan.questions, plan.resting) == (3 * sum(expected), sum(given.values()) - sum(expected))


def test_answers_count_by_their_choice_and_wordings_by_their_words():
    given = {(RED, "No."): 5, ("is the light red", "No, it is green."): 6, (RED, "Yes."): 2, (RED, "yes"): 1}
    said = Counter(each.answers[0][0].lower() for _, each in asked(plan_of(scenes_of(given))))
    assert said == {"n": 3, "y": 3}


def test_questions_take_turns_so_that_enough_epochs_ask_them_all():
    scenes = scenes_of({(RED, "No."): 12, (RED, "Yes."): 4})
    plan = plan_of(scenes, epochs=3)
    times = Counter(scene for epoch in range(3) for scene, _ in asked(plan, epoch))
    assert [times[scene.id] for scene in scenes] == [1] * 12 + [3] * 4
    assert set(asked(plan)) != set(asked(plan_of(scenes, seed=1)))


def test_a_weight_repeats_what_is_even():
    plan = plan_of(scenes_of({(RED, "No."): 12, (RED, "Yes."): 4}), weight=2)
    assert tally(plan) == {(RED, "No."): 8, (RED, "Yes."): 8}


def test_even_data_keeps_its_plan():
    scenes = scenes_of({(RED, "No."): 7, (RED, "Yes."): 7})
    assert list(plan_of(scenes, epochs=2)) == list(plan_of(scenes, epochs=2, even_answers=False))


@pytest.fixture
def lopsided(settings, scenes, tmp_path):
    """Nine noes and three yeses, and no follow-ups."""
    answers = ["No."] * 9 + ["Yes."] * 3
    made = (
        replace(scenes[0], id=str(number), questions=(Question("q", RED, (answer,)),))
        for number, answer in enumerate(answers)
    )
    write_scenes(path := tmp_path / "lopsided.jsonl", made)
    short = {"max_steps": None, "batch_size": 6, "model.frames": 1, "model.max_tiles": 1, "save_steps": 1}
    return settings | short | {"data": path, "validation": path, "output": tmp_path / "run"}


def test_the_laptop_recipe_evens_and_says_so_but_validates_on_everything(lopsided, capsys):
    assert list(logged(run := train("lingoqa-small", lopsided))) == [1]
    assert "each epoch leaves out 6 questions" in capsys.readouterr().err
    assert "evened" in (run / "README.md").read_text()
    assert prepare_job(load_recipe("lingoqa-small", lopsided)).validation_plan.questions == 12


def test_a_run_that_was_not_evened_goes_on_only_so(lopsided, capsys):
    plain = lopsided | {"even_answers": False}
    losses = logged(run := train("lingoqa-small", plain))
    assert len(losses) == 2
    assert "leaves out" not in capsys.readouterr().err
    (run / "drive_leo.json").unlink()
    with pytest.raises(DriveLeoError, match="even_answers changed from False to True"):
        train("lingoqa-small", lopsided)
    assert logged(train("lingoqa-small", plain)) == losses
