import json

import pytest
from typer.testing import CliRunner

from drive_leo.apps.cli import app
from drive_leo.errors import DriveLeoError
from drive_leo.presets import shipped_names
from drive_leo.training.recipe import load_recipe
from drive_leo.training.zero import deepspeed_config


@pytest.mark.parametrize("name", shipped_names("recipes"))
def test_a_shipped_recipe_survives_being_written_out(name, tmp_path):
    recipe = load_recipe(name, ["data=a.jsonl", "model.frames=[0,4]", *["rewards=l2=0.5"] * ("grpo" in name)])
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
        ("dtype=fp16", "'auto', 'fp32' or 'bf16'"),
        ("keep_best=loss", "validation=FILE"),
        ("patience=2", "add keep_best"),
        ("judge=somewhere", "keep_best=lingo_judge"),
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


def test_help_lists_every_recipe():
    listed = CliRunner().invoke(app, ["train", "--help"]).stdout.partition("Shipped recipes:")[2]
    assert [line.split()[0] for line in listed.strip().splitlines()] == shipped_names("recipes")
