"""A GRPO run: what it learns, shows and refuses, and how it stops and goes on."""

import json
import shutil

import pytest

from drive_leo.checkpoints.exporting import merge
from drive_leo.checkpoints.manifest import read_manifest
from drive_leo.errors import DriveLeoError
from drive_leo.training.launch import train
from drive_leo.training.planning.dry_run import dry_run, format_dry_run
from drive_leo.training.recipe import load_recipe
from drive_leo.training.run_folder import RunFolder
from tests.training import rewards
from tests.training.helpers import likelihoods, logged, rewind

MINE = rewards.__file__


def shown(run):
    keys = ("loss", "reward", "entropy", "length", "cut_short", "no_signal", "kl", "grad_norm")
    return (
        [logged(run, key) for key in keys],
        (run / "completions.jsonl").read_text(),
        read_manifest(run).weights,
    )


@pytest.fixture(scope="module")
def unbroken(grpo_settings, tmp_path_factory):
    return train("grpo-small", grpo_settings | {"output": tmp_path_factory.mktemp("grpo") / "run"})


def test_it_learns_in_the_direction_of_its_reward_and_keeps_the_best_by_it(grpo_settings, tmp_path):
    reward = f"{MINE}:wordless"
    changes = {"rewards": reward, "keep_best": reward, "validation": grpo_settings["data"], "kl": 0}
    changes |= {"max_steps": 4, "eval_steps": 1, "logging_steps": 1, "save_steps": 99, "lora_rank": 0}
    changes |= {"model.max_new_tokens": 1, "group_size": 16, "learning_rate": 0.03, "schedule": "constant"}
    run = train("grpo-small", grpo_settings | changes | {"output": tmp_path})
    marks = logged(run, f"reward/{reward}")
    assert marks[4] < 0.7 * marks[1]
    assert logged(run, "reward") == {step: -mark for step, mark in marks.items()}
    validated = logged(run, f"eval_{reward}").values()
    assert RunFolder(run).best_so_far()[1] == min(validated) < max(validated)


def test_the_saved_completions_are_those_that_were_marked(unbroken):
    lines = list(map(json.loads, (unbroken / "completions.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    for line in lines:
        for each in line["completions"]:
            assert each["rewards"][f"{MINE}:Varied"] == rewards.Varied(line["question"], (), each["text"])
    assert "GRPO" in (unbroken / "README.md").read_text()


@pytest.mark.parametrize("broken", ["nan", "this raises"])
def test_a_broken_reward_names_its_question_and_the_run_goes_on_as_an_unbroken_one(
    grpo_settings, unbroken, tmp_path, monkeypatch, broken
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    rewind(run, 1, keep=["completions.jsonl"])
    with monkeypatch.context() as patch, pytest.raises(DriveLeoError, match=r"At step \d.*q3"):
        patch.setenv("BROKEN_REWARD", broken)
        train("grpo-small", grpo_settings | {"output": run})
    assert shown(train("grpo-small", grpo_settings | {"output": run})) == shown(unbroken)


def test_a_run_with_no_signal_stops_and_an_edited_reward_is_another_run(grpo_settings, tmp_path, capsys):
    mine = shutil.copy(MINE, tmp_path / "mine.py")
    same = grpo_settings | {
        "rewards": f"{mine}:constant",
        "kl": 0,
        "output": tmp_path / "run",
        "save_steps": 9,
    }
    with pytest.raises(
        DriveLeoError, match=r"No group has had a signal for 2 steps.*reward of 1.*checkpoint-2"
    ):
        train("grpo-small", same | {"signal_patience": 2})
    mine.write_text(mine.read_text() + "\n")
    with pytest.raises(DriveLeoError, match="file of a reward or of keep_best changed"):
        train("grpo-small", same)
    shutil.copy(MINE, mine)
    assert set(logged(train("grpo-small", same), "grad_norm").values()) == {0}
    assert "note: No group has had a signal for 4 steps" in capsys.readouterr().err


def test_a_reward_that_stopped_the_run_may_be_mended(grpo_settings, tmp_path):
    breaks = "calls = iter(range(99))\ndef f(question, references, answer): return 1 / (next(calls) < 20)"
    (tmp_path / "mine.py").write_text(breaks)
    same = grpo_settings | {"rewards": f"{tmp_path}/mine.py:f", "output": tmp_path / "run", "kl": 0}
    with pytest.raises(DriveLeoError, match="ZeroDivisionError"):
        train("grpo-small", same)
    assert RunFolder(tmp_path / "run").checkpoints()
    (tmp_path / "mine.py").write_text(breaks.replace("< 20", ">= 0"))
    assert RunFolder(train("grpo-small", same)).finished


def test_a_dry_run_bounds_the_completions(grpo_settings, unbroken, tmp_path):
    plan = dry_run("grpo-small", grpo_settings | {"output": tmp_path})
    assert (plan["questions"], plan["answer_tokens"]) == (16, 16 * 4 * 3)
    assert (
        "starting weights"
        in dry_run("grpo-small", grpo_settings | {"output": tmp_path, "device": "cuda"})["gpu_memory_parts"]
    )
    assert "completions" in format_dry_run(plan)


def test_in_bf16_it_starts_from_a_fine_tune_as_that_answers_and_merges_whole(
    grpo_settings, reference_run, tmp_path
):
    changes = {"model": reference_run, "dtype": "bf16", "max_steps": 2, "logging_steps": 1}
    run = train("grpo-small", grpo_settings | changes | {"output": tmp_path / "run"})
    assert logged(run, "kl")[1] == 0 < logged(run, "kl")[2]
    before, after, merged = (
        likelihoods(each, grpo_settings["data"]) for each in (reference_run, run, merge(run))
    )
    assert before != pytest.approx(after, abs=1e-3)
    assert merged == pytest.approx(after, abs=1e-4)


@pytest.mark.parametrize(
    "typed", ["Choice, a/Mine.py:F=.5", ["choice", "a/Mine.py:F = 0.5"], {"choice": 1, "a/Mine.py:F": 0.5}]
)
def test_rewards_take_weights_and_the_defaults_are_trls(typed, tmp_path):
    (tmp_path / "r.yaml").write_text("method: GRPO\ndata: a\noutput: b")
    recipe = load_recipe(tmp_path / "r.yaml", {"rewards": typed})
    assert recipe.rewards == {"choice": 1, "a/Mine.py:F": 0.5}
    assert (recipe.learning_rate, recipe.group_size, recipe.temperature, recipe.kl) == (1e-6, 8, 1, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": "none"}, "needs a reward"),
        ({"rewards": "choise"}, "did you mean 'choice'"),
        ({"rewards": "cider"}, "a reward marks one"),
        ({"rewards": "l2"}, "applies to none"),
        ({"rewards": "choice,Choice"}, "named twice"),
        ({"method": "sft"}, "add method=grpo"),
        ({"group_size": 1}, "group_size"),
        ({"temperature": 0}, "temperature"),
        ({"lora_dropout": 0.1}, "lora_dropout"),
        ({"turns": "chain"}, "turns=chain"),
        ({"deepspeed": "zero3"}, "ZeRO-3"),
        ({"model.context": 60, "model.max_new_tokens": 50}, "does not fit"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(grpo_settings, tmp_path, change, message):
    with pytest.raises(DriveLeoError, match=message):
        train("grpo-small", grpo_settings | change | {"output": tmp_path / "run"})
    assert not (tmp_path / "run").exists()
