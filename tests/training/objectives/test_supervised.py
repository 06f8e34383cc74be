"""What of a scene fine-tuning learns, and what it only reads."""

import pytest
import torch

from drive_leo.scenes import Question, Scene, write_scenes
from drive_leo.training.job import prepare_job
from drive_leo.training.objectives.supervised import Supervised
from drive_leo.training.recipe import load_recipe
from drive_leo.training.session import load_for_training

QUESTIONS = (
    Question("0", "Is it red?", ("Unsure",), learn=False),
    Question("1", "Why?", ("We stop",), parent="0", reasoning="A lamp glows"),
    Question("2", "Go?", ("<think>It is dark</think>No",)),
)


@pytest.fixture
def first_step(model_on, scenes, tmp_path):
    """The model, and the texts that its first step reads and learns."""

    def made(questions, **changes):
        scene = Scene("a", scenes[0].frames, questions, state={"speed_mps": 8.5}, system="Drive well.")
        write_scenes(tmp_path / "s.jsonl", [scene])
        settings = {"model": model_on("qwen3_5"), "data": tmp_path / "s.jsonl", "output": tmp_path / "run"}
        job = prepare_job(load_recipe("video-qwen3-vl", settings | changes))
        loaded = load_for_training(job, torch.float32)
        share = Supervised(job, loaded).read(job.plan[0])
        (row,) = (each.row for each in share.batches)
        assert share.labels == len(row.labelled)
        decode = loaded.processor.chat.tokenizer.decode
        return loaded.processor.spec, decode(row.ids[row.ids >= 0]), decode(row.labels[row.labelled])

    return made


def test_the_state_and_history_are_read_and_reasoning_is_learnt_unless_left_out(first_step):
    spec, read, learnt = first_step(QUESTIONS)
    assert (read.count("8.5"), read.count("Drive well."), "Unsure" in read, "Unsure" in learnt) == (
        1,
        1,
        True,
        False,
    )
    assert all(text in learnt for text in ("A lamp glows", "We stop", "It is dark", "No"))
    assert spec.think is True

    spec, read, learnt = first_step(QUESTIONS, reasoning="false")
    assert ("lamp" in read, "dark" in read, "We stop" in learnt, spec.think) == (False, False, True, None)


def test_a_model_gets_room_for_the_answers_that_it_learns_unless_a_limit_was_chosen(
    first_step, model_on, tmp_path
):
    long = (Question("0", "Where to?", ("(12.5, -0.25), " * 8,)),)
    (tmp_path / "m.yaml").write_text(f"extends: {model_on('qwen3_5')}\nmax_new_tokens: 64")
    spec, _, learnt = first_step(long, model=tmp_path / "m.yaml")
    assert 64 < spec.max_new_tokens < 2 * len(learnt)
    assert first_step(long, **{"model.max_new_tokens": 64})[0].max_new_tokens == 64
