"""Exported runs give our answers in plain transformers and PEFT, by the lines on their own cards."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from typer.testing import CliRunner

from drive_leo.apps.cli import app
from drive_leo.checkpoints.exporting import export, merge
from drive_leo.checkpoints.loading import resolve_model
from drive_leo.checkpoints.saving import save_model
from drive_leo.checkpoints.sources import read_config, read_processor
from drive_leo.errors import DriveLeoError
from drive_leo.inference.pictures import as_frames
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.prompts.trees import Tree, Turn
from drive_leo.spec import VISUAL_TOKEN
from tests import bases, tiny
from tests.model.helpers import TINY_ROSE, load, picture, run, save_adapter, stir

QUESTION = "What is in my lane?"


def follow_the_card(folder, monkeypatch, paths):
    """Runs the card's Python as it stands, without the video processor, which needs torchvision."""
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    assert "drive_leo" not in code
    base = folder
    if (adapter := folder / "adapter_config.json").exists():
        base = json.loads(adapter.read_text())["base_model_name_or_path"]
    processor, names = read_processor(str(folder), read_config(str(base))), {}
    with monkeypatch.context() as patch:
        # It takes no options, since those would reach the video processor too, which refuses `backend`.
        patch.setattr(hf.AutoProcessor, "from_pretrained", lambda _: processor)
        patch.chdir(folder.parent)
        exec(code, names)
    assert names["paths"] == [path.name for path in paths]
    return names


@torch.no_grad()
def assert_gives_our_answers(trained, folder, monkeypatch, capsys):
    ours = load(trained)
    prompts, tile = ours.processor, ours.processor.layout.tile_size
    paths = [folder.parent / f"frame{number + 1}.jpg" for number in range(prompts.spec.frames)]
    for number, path in enumerate(paths):
        picture(1.3 * tile + number, 0.7 * tile).resize((round(1.3 * tile), round(0.7 * tile))).save(path)
    capsys.readouterr()
    theirs = follow_the_card(folder, monkeypatch, paths)
    printed = capsys.readouterr().out

    plan = prompts.plan(as_frames(paths))
    expected = run(ours.model, Tree(prompts.root(plan), [Turn(prompts.prompt(plan.anchor, QUESTION), [0])]))
    found = theirs["model"](**theirs["inputs"], logits_to_keep=1).logits[0]
    torch.testing.assert_close(found, expected.logits, atol=5e-4, rtol=0)
    engine = SceneEngine(ours, "ours")
    assert printed == engine.answer(engine.encode(plan.frames), [QUESTION])[0].text + "\n"
    return theirs


def weight_names(folder):
    return {name for path in Path(folder).glob("*.safetensors") for name in load_file(path)}


@pytest.mark.parametrize("name", [*bases.OWN, "Qwen2.5-VL-7B-Instruct"])
def test_both_formats_give_our_answers(model_on, tmp_path, monkeypatch, capsys, name):
    settings = {"max_tiles": 4} if name in ("internvl", "smolvlm") else {"max_tiles": 2}
    trained = save_adapter(model_on(name), tmp_path / "run", system_prompt="Say ``` no more.", **settings)
    for format in ("transformers", "peft"):
        assert_gives_our_answers(trained, export(trained, format=format), monkeypatch, capsys)
    assert weight_names(tmp_path / "run-transformers") == weight_names(resolve_model(trained).spec.base)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("smolvlm", {"frames": 1, "max_tiles": 1}), ("internvl", {"frame_labels": False, "tiling": "none"})],
)
def test_a_full_fine_tune_is_exported_with_a_processor_that_needs_no_options(
    model_on, tmp_path, monkeypatch, capsys, name, settings
):
    loaded = load(model_on(name), **settings)
    stir(loaded.model)
    save_model(loaded, tmp_path / "run")
    arguments = ["merge", str(tmp_path / "run"), "--format", "Transformers", "--out", str(tmp_path / "out")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    card = assert_gives_our_answers(tmp_path / "run", tmp_path / "out", monkeypatch, capsys)
    plain = card["processor"].apply_chat_template(
        card["messages"], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert plain["pixel_values"].equal(card["inputs"]["pixel_values"])


def test_bf16_halves_an_export_and_other_tilings_are_flagged(model_on, tmp_path, capsys):
    trained = save_adapter(model_on("internvl"), tmp_path / "run", tiling="overlap")
    folder = export(trained, bf16=True)
    assert {each.dtype for each in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
    assert hf.AutoModelForImageTextToText.from_pretrained(folder).dtype == torch.bfloat16
    assert "has no tiling=overlap" in capsys.readouterr().err
    assert "do not match training" in (folder / "README.md").read_text()


@pytest.mark.parametrize(("settings", "reason"), [({}, "has 2 encoders"), (TINY_ROSE, "is a ROSE")])
def test_designs_that_transformers_lacks_are_pointed_to_serve(tiny_model, tmp_path, settings, reason):
    save_model(load(tiny_model, **settings), tmp_path / "run")
    with pytest.raises(DriveLeoError, match=f"{reason}.*drive-leo serve"):
        export(tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_what_is_not_an_adapter_for_its_base_is_refused_as_peft(model_on, tmp_path):
    save_model(load(model_on("smolvlm")), tmp_path / "whole")
    on_a_run = save_adapter(tmp_path / "whole", tmp_path / "second")
    for trained, reason in [
        (tmp_path / "whole", "has no adapter"),
        (on_a_run, "other weights than its base"),
    ]:
        with pytest.raises(DriveLeoError, match=f"{reason}.*--format transformers"):
            export(trained, format="peft")
    with pytest.raises(DriveLeoError, match="is not a run"):
        export(model_on("smolvlm"))
    with pytest.raises(DriveLeoError, match="not a format"):
        export(on_a_run, format="gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["second", "whole"]


@pytest.mark.parametrize("format", ["transformers", "peft"])
def test_a_base_that_has_moved_is_named_with_base_and_checked(
    model_on, tmp_path, monkeypatch, capsys, format
):
    base = shutil.copytree(resolve_model(model_on("smolvlm")).spec.base, tmp_path / "base")
    trained = save_adapter(
        tiny.write_yaml(tmp_path / "m.yaml", base=str(base), max_new_tokens=4), tmp_path / "run"
    )
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(DriveLeoError, match="--base FOLDER"):
        export(trained, format=format)
    other = hf.AutoModelForImageTextToText.from_pretrained(moved)
    stir(other)
    other.save_pretrained(shutil.copytree(moved, tmp_path / "other"))
    with pytest.raises(DriveLeoError, match="trained on other weights"):
        export(trained, format=format, base=tmp_path / "other")
    folder = export(trained, format=format, base=moved)
    base.symlink_to(moved)
    assert_gives_our_answers(trained, folder, monkeypatch, capsys)


def test_a_timed_run_on_qwen_drive_is_exported_as_plain_qwen(model_on, tmp_path, monkeypatch, capsys):
    trained = save_adapter(
        model_on(bases.DRIVE), tmp_path / "run", max_tiles=2, frame_times=True, think=False
    )
    assert_gives_our_answers(trained, folder := export(trained), monkeypatch, capsys)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "qwen3_5"
    with pytest.raises(DriveLeoError, match="--format transformers"):
        export(trained, format="peft")


def test_a_video_runs_card_gives_our_ids(model_on, tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    trained = save_adapter(model_on("Qwen3-VL-4B-Instruct"), tmp_path / "run", max_tiles=2, video=True)
    paths = [tmp_path / f"frame{number}.jpg" for number in (1, 2)]
    for path in paths:
        picture(200, 100).save(path)
    theirs, ours = follow_the_card(export(trained), monkeypatch, paths), load(trained).processor
    plan = ours.plan(as_frames(paths))
    ids = [theirs["model"].config.video_token_id if each == VISUAL_TOKEN else each for each in plan.ids]
    assert theirs["inputs"]["input_ids"][0].tolist() == ids + ours.prompt(plan.anchor, QUESTION)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_servers_would_decode_as_the_run_does_in_its_bases_dtype(model_on, tmp_path, temperature):
    base = shutil.copytree(resolve_model(model_on("smolvlm")).spec.base, tmp_path / "base")
    bases.rewrite(base / "config.json", lambda config: config.update(dtype="bfloat16"))
    model = tiny.write_yaml(tmp_path / "m.yaml", base=str(base), temperature=temperature)
    folder = export(save_adapter(model, tmp_path / "run"))
    decoding = hf.GenerationConfig.from_pretrained(folder)
    decoding.validate(strict=True)
    assert (decoding.top_k, decoding.temperature) == ((0, 0.7) if temperature else (1, 1))
    assert "max_new_tokens" not in (folder / "generation_config.json").read_text()
    assert "float32" not in (folder / "config.json").read_text()
    assert {each.dtype for each in load_file(folder / "model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_leaves_out_a_projector_that_did_not_change(model_on, tmp_path, dtype):
    def exported(name, size):
        trained = save_adapter(model_on("qwen3_vl"), tmp_path / name, dtype, size=size)
        folder = export(trained, format="peft")
        config = json.loads((folder / "adapter_config.json").read_text())
        return config, weight_names(folder), (folder / "README.md").read_text()

    config, names, card = exported("frozen", 0)
    assert config["modules_to_save"] is None and "--enable-lora" in card
    assert names == {
        f"base_model.model.{module}.lora_{side}.weight"
        for module in config["target_modules"]
        for side in "AB"
    }
    assert "line break" not in card
    config, names, card = exported("trained", 0.1)
    assert config["modules_to_save"] and "Merge it" in card and "--enable-lora" not in card


def test_a_folders_name_is_text_on_its_card(model_on, tmp_path):
    name = "<img src=x onerror=alert(1)> [a](b) `c`"
    card = (
        export(save_adapter(model_on("smolvlm"), tmp_path / "run"), tmp_path / name) / "README.md"
    ).read_text()
    page = MarkdownIt().render(card)
    assert f"<h1>{html.escape(name)}</h1>" in page and "<img" not in page and "<a " not in page


@pytest.mark.parametrize("file", ["notes.txt", "run.json"])
def test_overwrite_takes_no_folder_that_is_not_an_export(model_on, tmp_path, file):
    (out := tmp_path / "out").mkdir()
    for name in {file, "config.json" if file == "run.json" else file}:
        (out / name).write_text("{}")
    with pytest.raises(DriveLeoError, match="is no export"):
        merge(save_adapter(model_on("smolvlm"), tmp_path / "run"), out, overwrite=True)
