from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drive_leo.checkpoints.loading import load_processor
from drive_leo.scenes import Question, Scene, read_scenes
from drive_leo.training.planning.dealing import cost_of, deal
from drive_leo.training.planning.plan import StepPlan
from drive_leo.training.recipe import load_recipe

BASE = load_recipe("lingoqa-small", {"data": "unused", "epochs": 1})


def scenes_of(counts, name="s"):
    return [
        Scene(f"{name}{index}", (), tuple(Question(str(n), f"Is {n} a car?", ("Yes",)) for n in range(count)))
        for index, count in enumerate(counts)
    ]


def plan_of(scenes, **changes):
    return StepPlan([(scenes, 1.0)], BASE.model_copy(update=changes))


def asked(steps):
    return [(group.scene.id, index) for step in steps for group in step for index in group.questions]


@pytest.fixture(scope="module")
def processor(tiny_model):
    return load_processor(tiny_model)


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(st.integers(1, 45), min_size=1, max_size=12), st.integers(1, 50), st.sampled_from([None, 1, 4])
)
def test_an_epoch_asks_each_question_once_in_full_batches(counts, batch_size, limit):
    plan = plan_of(scenes_of(counts), batch_size=batch_size, questions_per_sequence=limit)
    assert sorted(asked(plan)) == sorted((f"s{i}", n) for i, count in enumerate(counts) for n in range(count))
    assert all(len(asked([step])) == batch_size for step in list(plan)[:-1])
    assert all(len(group.questions) <= (limit or 45) for step in plan for group in step)


def test_the_order_follows_the_seed_and_the_epoch_but_not_the_turns():
    scenes = scenes_of([5, 6, 7, 6])
    order = asked(plan_of(scenes, epochs=2))
    assert (
        order == asked(plan_of(scenes, max_steps=8)) == asked(plan_of(scenes, epochs=2, turns="stochastic"))
    )
    assert order != asked(plan_of(scenes, epochs=2, seed=1))
    assert order[:24] != order[24:]
    assert [plan_of(scenes, batch_size=5, max_steps=n).questions for n in (4, 5, 7)] == [20, 24, 34]


def test_one_question_a_sequence_mixes_clips_as_a_plain_shuffle_does():
    scenes = scenes_of([16] * 200)

    def clips_a_batch(limit):
        plan = plan_of(scenes, batch_size=128, questions_per_sequence=limit)
        return sum(len({group.scene.id for group in step}) for step in plan) / len(plan)

    assert clips_a_batch(1) == pytest.approx(200 * (1 - (1 - 128 / 3200) ** 16), rel=0.03)
    assert clips_a_batch(None) == 8


def test_weights_say_how_often_a_file_comes_up():
    plan = StepPlan([(scenes_of([1] * 10, "a"), 2.5), (scenes_of([1] * 10, "b"), 0.3)], BASE)
    assert Counter(scene[0] for scene, _ in asked(plan)) == {"a": 25, "b": 3}


@pytest.mark.parametrize("beta", [(2.0, 2.0), (3.0, 1.0)])
def test_stochastic_parents_and_depths_follow_the_formula(beta):
    """Each earlier turn is an ancestor with chance β / (α + β), so depth is binomial."""
    keep, count = beta[1] / sum(beta), 6000
    plan = plan_of(scenes_of([4] * count), batch_size=4, turns="stochastic", turns_beta=beta)
    trees = [step[0].drawn for step in plan]

    def depth(tree, turn):
        return 0 if tree[turn] == -1 else 1 + depth(tree, tree[turn])

    parents, depths = Counter(tree[3] for tree in trees), Counter(depth(tree, 3) for tree in trees)
    drop = 1 - keep
    assert [parents[each] / count for each in (2, 1, 0, -1)] == pytest.approx(
        [keep, drop * keep, drop**2 * keep, drop**3], abs=0.025
    )
    binomial = [drop**3, 3 * keep * drop**2, 3 * keep**2 * drop, keep**3]
    assert [depths[each] / count for each in range(4)] == pytest.approx(binomial, abs=0.025)


def paths(hands):
    """Every scored turn's tokens from the root."""
    found = []
    for sequence in (sequence for hand in hands for batch in hand for sequence in batch):
        texts = {-1: ()}
        for place, turn in enumerate(sequence.turns):
            texts[place] = (*texts[turn.parent], *turn.question, *turn.answer)
            found += [(sequence.scene.id, texts[place])] * turn.scored
    return sorted(found)


@pytest.mark.parametrize("turns", ["independent", "chain", "stochastic"])
def test_ranks_and_budgets_change_no_question_and_leave_no_rank_idle(processor, turns):
    (step,) = plan_of(scenes_of([41, 1]), batch_size=42, turns=turns)
    expected = paths(deal(step, processor, 1, 10**6))
    assert len(expected) == 42
    for ranks, budget in ((8, 10**6), (3, 100), (1, 1)):
        hands = deal(step, processor, ranks, budget)
        assert paths(hands) == expected
        assert all(hand[0] for hand in hands)
        assert len(set(map(len, hands))) == 1
        assert all(cost_of(batch) <= budget or len(paths([[batch]])) == 1 for hand in hands for batch in hand)


def test_ranks_are_balanced_by_tokens(processor, tiny_scenes):
    clips = read_scenes(tiny_scenes)
    (step,) = plan_of([replace(clips[n % 5], id=str(n)) for n in range(30)], batch_size=1000)
    loads = [sum(map(cost_of, hand)) for hand in deal(step, processor, 4, 500)]
    assert max(loads) < 1.1 * min(loads)


def test_a_named_parent_is_kept_even_across_steps(processor):
    scene = Scene("s", (), (Question("a", "Red?", ("No",)), Question("b", "Green?", ("Yes",), parent="a")))
    steps = plan_of([scene], batch_size=1)
    texts = [processor.chat.decode(ids) for step in steps for _, ids in paths(deal(step, processor, 1, 100))]
    assert texts == ["Red?\nassistant\nNo", "Red?\nassistant\nNo\nuser\nGreen?\nassistant\nYes"]


def test_a_chain_that_fills_the_context_starts_again(tiny_model):
    processor = load_processor(tiny_model, {"context": 100})
    (step,) = plan_of(scenes_of([30]), batch_size=30, turns="chain")
    lengths = [len(ids) + len(processor.plan([]).ids) for _, ids in paths(deal(step, processor, 1, 10**6))]
    assert len(lengths) == 30
    assert 75 < max(lengths) <= 100


def test_a_question_kept_as_context_is_shown_but_never_learnt(processor):
    first = Question("a", "Red?", ("No",), context=True)
    plan = plan_of([Scene("s", (), (first, Question("b", "Green?", ("Yes",), parent="a")))], batch_size=1)
    ((_, ids),) = paths(deal(plan[0], processor, 1, 100))
    assert (len(plan), processor.chat.decode(ids)) == (1, "Red?\nassistant\nNo\nuser\nGreen?\nassistant\nYes")
