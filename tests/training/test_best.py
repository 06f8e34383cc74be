"""Keeping the best model and stopping early, in an unbroken run and in a resumed one."""

import os
import shutil
import signal
from dataclasses import replace

import pytest

from drive_leo.checkpoints.manifest import read_manifest
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.scoring import score
from drive_leo.scenes import Question, read_scenes, write_scenes
from drive_leo.training.callbacks import Display
from drive_leo.training.launch import train
from drive_leo.training.run_folder import RunFolder
from drive_leo.workflows.predict import predict
from tests import tiny
from tests.training.helpers import logged, rewind


@pytest.fixture(scope="module")
def overfitting(settings, tmp_path_factory):
    """The validation answers are partly like the data's, so their loss falls and then rises."""
    path = tiny.make_scenes(tmp_path_factory.mktemp("held out"), [1], seed=1)
    question = Question("q", "Is there a car 1 ahead?", ("Yes, we should stop",))
    write_scenes(path, [replace(read_scenes(path)[0], questions=(question,))])
    changes = {"validation": path, "keep_best": "loss", "patience": 3, "max_steps": 30, "lora_rank": 0}
    return settings | changes | {"eval_steps": 1, "save_steps": 1, "keep_checkpoints": 30}


@pytest.fixture(scope="module")
def unbroken(overfitting, tmp_path_factory):
    return train("lingoqa-small", overfitting | {"output": tmp_path_factory.mktemp("best") / "run"})


def best_step(run):
    losses = logged(run, "eval_loss")
    return min(losses, key=losses.get)


def outcome(run):
    return logged(run, "eval_loss"), read_manifest(run).weights, read_manifest(run / "best").weights


def test_the_lowest_loss_is_kept_and_patience_ends_the_run(unbroken):
    best = best_step(unbroken)
    assert 1 < best == max(logged(unbroken)) - 3 < 27
    kept = read_manifest(unbroken / "best").weights
    assert kept == read_manifest(unbroken / f"checkpoint-{best}").weights != read_manifest(unbroken).weights
    assert f"at step {best}," in (unbroken / "README.md").read_text()


@pytest.mark.parametrize("after_the_best", [0, 3])
def test_a_signal_that_skips_a_validation_changes_neither(
    overfitting, unbroken, tmp_path, monkeypatch, after_the_best
):
    def interrupt(self, args, state, control, **kwargs):
        if state.global_step + 1 == best_step(unbroken) + after_the_best:
            os.kill(os.getpid(), signal.SIGTERM)

    same = overfitting | {"output": tmp_path, "keep_checkpoints": 1, "save_steps": 100}
    with monkeypatch.context() as patch:
        patch.setattr(Display, "on_step_begin", interrupt)
        with pytest.raises(DriveLeoError, match="Stopped by a signal"):
            train("lingoqa-small", same)
    assert outcome(train("lingoqa-small", same)) == outcome(unbroken)


def test_a_best_that_is_newer_than_the_checkpoint_or_half_swapped_stands(overfitting, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    rewind(run, best_step(unbroken) - 1, keep=["best"])
    (run / "best").rename(run / ".earlier-best")
    for change, message in (
        ({"validation": overfitting["data"]}, "validation file"),
        ({"patience": 9}, "patience"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            train("lingoqa-small", overfitting | change | {"output": run})
    stamp = (run / ".earlier-best" / "drive_leo.json").stat().st_mtime_ns
    assert outcome(train("lingoqa-small", overfitting | {"output": run, "keep_checkpoints": 1})) == outcome(
        unbroken
    )
    assert (run / "best" / "drive_leo.json").stat().st_mtime_ns == stamp
    assert len(RunFolder(run).checkpoints()) == 1


def test_a_metric_is_what_predict_and_score_give_and_leaves_the_losses_alone(
    settings, reference_run, tmp_path
):
    first, *others = read_scenes(settings["data"])
    follow_up = Question("more", "Is there a car 1 ahead?", ("Yes, there is one",), parent="q0")
    write_scenes(tmp_path / "val.jsonl", [replace(first, questions=(*first.questions, follow_up)), *others])
    changes = {"keep_best": "ROUGE-L", "validation": tmp_path / "val.jsonl", "output": tmp_path / "run"}
    run = train("lingoqa-small", settings | changes | {"eval_steps": 4})
    assert logged(run) == logged(reference_run)
    values = logged(run, "eval_rouge_l")
    predict(tmp_path / "val.jsonl", run / "best", tmp_path / "p.csv")
    assert score(tmp_path / "p.csv", metrics="rouge_l")["rouge_l"] == pytest.approx(max(values.values()))
    assert min(values.values()) < max(values.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keep_best": "los"}, "did you mean 'loss'"),
        ({"keep_best": "balanced_choice"}, "cannot be scored by keep_best=balanced_choice"),
        ({"keep_best": "lingo_judge", "judge": "/no/such/judge"}, "cannot be loaded"),
    ],
)
def test_a_metric_that_cannot_be_had_costs_no_training(settings, tmp_path, change, message):
    with pytest.raises(DriveLeoError, match=message):
        train("lingoqa-small", settings | change | {"output": tmp_path / "run"})
    assert not (tmp_path / "run").exists()
