"""The controls, Visual Contribution, and the Latin square with CRA and CRA+."""

from collections import Counter
from itertools import pairwise, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.latin_square import FILLER_QUESTION, MAX_CONVERSATION, conversations, orderings
from drive_leo.evaluation.scoring import score
from drive_leo.inference.interface import Query
from drive_leo.inference.loading import load_engine
from drive_leo.predictions import Prediction, read_predictions, read_record, write_predictions
from drive_leo.scenes import Frame, Scene, read_scenes, write_scenes
from drive_leo.workflows.predict import predict
from drive_leo.workflows.predict.tasks import shown_frames

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return load_engine(tiny_model, settings={"max_new_tokens": 3})


@quick
@given(st.integers(1, 40))
def test_the_square_is_balanced(count):
    square = orderings(count)
    everyone = list(range(count + count % 2))
    assert all(sorted(line) == everyone for line in (*square, *zip(*square, strict=True)))
    assert Counter(pair for order in square for pair in pairwise(order)) == Counter(permutations(everyone, 2))


@quick
@given(st.integers(0, 100))
def test_conversations_hold_each_question_once(count):
    parts = conversations(range(count))
    assert [question for part in parts for question in part] == list(range(count))
    assert all(1 <= len(part) <= MAX_CONVERSATION for part in parts)


@quick
@given(st.integers(2, 30), st.integers(0, 1000))
def test_shuffling_leaves_no_scene_its_own_frames(count, seed):
    scenes = [Scene(str(n), (Frame(f"{n}.jpg"),)) for n in range(count)]
    shown = shown_frames(scenes, "shuffled", seed)
    assert set(shown) == {scene.frames for scene in scenes}
    assert all(frames != scene.frames for scene, frames in zip(scenes, shown, strict=True))


def test_one_scene_cannot_be_shuffled():
    with pytest.raises(DriveLeoError, match="at least two scenes"):
        shown_frames([Scene("alone", ())], "shuffled", 0)


def test_each_control_shows_what_it_says(engine, tiny_model, tiny_scenes, tmp_path):
    scenes = read_scenes(tiny_scenes)[:2]
    write_scenes(tmp_path / "two.jsonl", scenes)
    # Two frames share six tiles, so the last had a budget of three.
    last_alone = load_engine(tiny_model, settings={"frames": 1, "max_tiles": 3, "max_new_tokens": 3})
    questions = [question.question for question in scenes[1].questions]
    seen = []
    for control, model, frames in (
        (None, engine, scenes[1].frames),
        ("blind", engine, ()),
        ("shuffled", engine, scenes[0].frames),
        ("last-frame", last_alone, scenes[1].frames),
    ):
        out = tmp_path / f"{control}.csv"
        seen.append([row.answer for row in predict(tmp_path / "two.jsonl", engine, out, control=control)[1:]])
        assert seen[-1] == [answer.text for answer in model.answer(model.encode(frames), questions)]
        assert read_record(out)["method"]["control"] == control
    assert len(set(map(tuple, seen))) == 4


def test_probes_equal_their_questions_asked_one_by_one(engine, tiny_scenes, tmp_path):
    scene = read_scenes(tiny_scenes)[2]
    write_scenes(tmp_path / "one.jsonl", [scene])
    out = tmp_path / "run.csv"
    predict(tmp_path / "one.jsonl", engine, out, visual_contribution=True, latin_square=True)
    rows, seeing, blind = read_predictions(out), engine.encode(scene.frames), engine.encode(())

    texts = [*(question.question for question in scene.questions), FILLER_QUESTION]
    expected = [[] for _ in texts]
    for order in ([0, 1, 3, 2], [1, 2, 0, 3], [2, 3, 1, 0], [3, 0, 2, 1]):
        history = ()
        for index in order:
            (answer,) = engine.answer(seeing, [Query(texts[index], history)])
            expected[index].append(answer.text)
            history += ((texts[index], answer.text),)
    assert [list(row.reordered) for row in rows] == expected[:3]

    gains = []
    for question in scene.questions:
        asked = [question.question], question.answers
        gains.append(engine.log_prob(seeing, *asked)[0] - engine.log_prob(blind, *asked)[0])
    result = score(out, metrics="match")
    assert [row["visual_contribution"] for row in result["rows"]] == pytest.approx(gains, abs=1e-3)
    assert result["visual_contribution"] == pytest.approx(sum(gains) / 3, abs=1e-3)


def test_cra_is_the_mean_over_orderings_and_cra_plus_their_product(write_references, tmp_path):
    held = [("yes", "yes", "yes", "yes"), ("yes", "no", "no", "no"), ("no", "Yes, it is"), ()]
    rows = [Prediction(f"s{n}", "q0", "yes", reordered=answers) for n, answers in enumerate(held)]
    write_predictions(tmp_path / "run.csv", rows)
    result = score(tmp_path / "run.csv", write_references([[("Is it?", ("Yes.",))]] * 4), "choice")
    assert result["cra"] == pytest.approx(100 * (1 + 1 / 4 + 1 / 2) / 3)
    assert result["cra_plus"] == pytest.approx(100 / 3)
    assert any("CRA was not measured: 1" in note for note in result["notes"])
