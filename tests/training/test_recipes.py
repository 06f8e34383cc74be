import json
import os
import subprocess
import time

import pytest
from PIL import Image
from safetensors.torch import load_file

from drive_leo.checkpoints import loading
from drive_leo.checkpoints.sources import SourceUnavailableError
from drive_leo.errors import DriveLeoError
from drive_leo.presets import shipped_names
from drive_leo.scenes import Question, Scene, frames_from_images, write_scenes
from drive_leo.training.dry_run import dry_run, format_dry_run
from drive_leo.training.recipe import load_recipe
from drive_leo.training.slurm import write_sbatch
from drive_leo.training.zero import deepspeed_config


@pytest.mark.parametrize("name", shipped_names("recipes"))
def test_a_shipped_recipe_survives_being_written_out(name, tmp_path):
    recipe = load_recipe(name, ["data=a.jsonl", "model.frames=[0,4]"])
    (tmp_path / "recipe.yaml").write_text(recipe.as_yaml())
    assert load_recipe(tmp_path / "recipe.yaml") == recipe


def test_the_papers_settings():
    expected = {
        "model": "leo-8b", "train": ["projectors", "language"], "lora_rank": 0, "learning_rate": 4e-5,
        "batch_size": 128, "epochs": 1, "schedule": "cosine", "warmup_ratio": 0.03, "weight_decay": 0.01,
        "adam_betas": [0.9, 0.999], "deepspeed": "zero2", "gradient_checkpointing": True,
    }  # fmt: skip
    for name, own in {
        "sft-8b": {},
        "align-8b": {"train": ["projectors"], "learning_rate": 4e-4},
        "lingoqa-8b": {"questions_per_sequence": 1},
        "lingoqa-8b-fast": {"questions_per_sequence": None},
    }.items():
        assert (
            load_recipe(name, ["data=x"]).model_dump(mode="json", include={*expected, *own}) == expected | own
        )


@pytest.mark.parametrize("typed", ["a.jsonl,b.jsonl:0.5", "[a.jsonl, {path: b.jsonl, weight: .5}]"])
def test_data_takes_several_files_with_weights(typed):
    data = load_recipe("lingoqa-small", [f"data={typed}"]).data
    assert [(each.path, each.weight) for each in data] == [("a.jsonl", 1), ("b.jsonl", 0.5)]


def test_a_users_file_extends_a_recipe_and_text_stays_text(tmp_path):
    text = "\ufeffextends: lingoqa-small\r\ndata: a.jsonl\r\nlearning_rate: 1e-4\r\n"
    text += "model:\r\n  merge: append\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    recipe = load_recipe(tmp_path / "mine.yaml", ["output=007", "model.system_prompt=[Note]: no: yes"])
    assert (recipe.learning_rate, recipe.lora_rank, recipe.output, recipe.model) == (
        1e-4,
        16,
        "007",
        "leo-small",
    )
    inherited = {"frames": 1, "max_tiles": 1}
    assert recipe.model_settings == inherited | {"merge": "append", "system_prompt": "[Note]: no: yes"}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("max_step=3", "unknown key 'max_step'; the nearest known one is 'max_steps'"),
        ("frames=3", "nearest known one is 'model.frames'"),
        ("batch_size=0", "batch_size='0'"),
        ("learning_rate=nan", "finite"),
        ("batch_size", "key=value"),
        ("train=projectors", "add language to train"),
        ("data=[", "not a valid list"),
    ],
)
def test_a_bad_setting_is_refused_by_name(word, message):
    with pytest.raises(DriveLeoError, match=message):
        load_recipe("lingoqa-small", ["data=x", word])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "line 1"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("", "no settings"),
        ("extends: r.yaml", "itself"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(DriveLeoError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_a_deepspeed_file_may_not_overrule_the_recipe(tmp_path):
    path, zero = tmp_path / "zero.json", {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    path.write_text(json.dumps(zero | {"train_batch_size": "auto"}))
    assert deepspeed_config(str(path), 1.0)["zero_optimization"] == {"stage": 2}
    path.write_text(json.dumps(zero | {"gradient_accumulation_steps": 4}))
    with pytest.raises(DriveLeoError, match="gradient_accumulation_steps, which the recipe decides"):
        deepspeed_config(str(path), 1.0)


def test_a_dry_run_reads_no_weights_and_foretells_the_run(settings, reference_run, tmp_path, monkeypatch):
    monkeypatch.delattr(loading, "assemble")
    plan = dry_run("lingoqa-small", settings | {"output": tmp_path / "run"})
    assert not (tmp_path / "run").exists()
    assert (plan["steps"], plan["questions"], plan["tokens_estimated"]) == (7, 18 + 8, False)
    assert plan["trainable_parameters"] == sum(
        v.numel() for v in load_file(reference_run / "adapter.safetensors").values()
    )
    files = [reference_run / "checkpoint-6" / name for name in ("adapter.safetensors", "optimizer.pt")]
    assert plan["checkpoint_disk_on_cpu"] == pytest.approx(
        sum(path.stat().st_size for path in files), rel=0.2
    )


def test_the_large_recipes_can_be_planned_without_the_hub(tmp_path, monkeypatch, capsys):
    def unreachable(spec):
        raise SourceUnavailableError("No hub.")

    monkeypatch.setattr(loading, "build_config", unreachable)
    Image.new("RGB", (1600, 900)).save(tmp_path / "a.jpg")
    questions = tuple(
        Question(str(n), "What is the current action?", ("I am slowing down. " * 3,)) for n in range(44)
    )
    write_scenes(
        tmp_path / "s.jsonl",
        [Scene(str(n), frames_from_images([tmp_path / "a.jpg"] * 5), questions) for n in range(4)],
    )
    where = {"data": tmp_path / "s.jsonl", "output": tmp_path / "run"}
    paper, lora = dry_run("lingoqa-8b", where, ranks=8), dry_run("lingoqa-8b-lora", where)
    assert "shipped shapes" in capsys.readouterr().err
    assert paper["tokens"] > 176 * 3072
    assert 7.7e9 < paper["trainable_parameters"] < 7.9e9
    assert paper["gpu_memory"] < 80 * 2**30
    assert lora["gpu_memory"] < 24 * 2**30
    assert "about " in format_dry_run(paper)


@pytest.mark.parametrize("out_of_time", [False, True])
def test_the_sbatch_script_requeues_when_time_runs_out(settings, tmp_path, out_of_time):
    """Slurm's three commands are played by scripts that note what they were asked."""
    script = write_sbatch("lingoqa-small", settings | {"output": tmp_path / "a run; $(x)"}, nproc=4, nnodes=2)
    waiting = "trap 'sleep 0.2; echo saved >> calls; exit 1' TERM; echo $$ > pid; "
    waiting += "for i in $(seq 600); do sleep 0.1; done"
    commands = {
        "srun": 'printf "%s\\n" "$@" > words; ' + (waiting if out_of_time else "true"),
        "scancel": "kill -TERM $(cat pid)",
        "scontrol": 'if [ $1 = show ]; then echo node1; echo node2; else echo "$@" >> calls; fi',
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\ncd {tmp_path}\n{text}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}
    job = subprocess.Popen(["bash", script], env=os.environ | slurm)
    if out_of_time:
        while not (tmp_path / "pid").exists() and job.poll() is None:
            time.sleep(0.05)
        subprocess.run(["kill", "-USR1", str(job.pid)], check=True)
    assert job.wait(60) == int(out_of_time)
    words = (tmp_path / "words").read_text().splitlines()
    assert load_recipe(words[4]).output == str(tmp_path / "a run; $(x)")
    assert (
        " ".join(words[5:])
        == "--nproc 4 --nnodes 2 --rdzv-backend c10d --rdzv-id 42 --rdzv-endpoint node1:20042"
    )
    assert "#SBATCH --requeue" in script.read_text()
    calls = tmp_path / "calls"
    assert (calls.read_text() if calls.exists() else "") == "saved\nrequeue 42\n" * out_of_time
