"""What version 1 stored opens whole. The fixture is never written again: a new version adds its own."""

import json
import shutil
from pathlib import Path

import pytest

from drive_leo.checkpoints.loading import resolve_model
from drive_leo.errors import DriveLeoError
from drive_leo.inference.loading import load_engine
from drive_leo.scenes import read_scenes
from drive_leo.training.launch import train
from drive_leo.training.recipe import load_recipe
from drive_leo.workflows.sweep.file import expand, load_sweep
from drive_leo.workflows.sweep.table import format_sweep
from tests import places
from tests.training.helpers import logged

FIXTURE = places.FIXTURES / "training-v1"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("folder", ["model", "run/checkpoint-2"])
def test_a_whole_model_and_an_adapter_answer_as_they_did(expected, folder):
    model, scene = load_engine(folder, device="cpu"), read_scenes("scenes.jsonl")[0]
    questions, answers = zip(*((each.question, each.answers[0]) for each in scene.questions), strict=True)
    assert model.log_prob(model.encode(scene.frames), questions, answers) == pytest.approx(
        expected[folder], abs=1e-3
    )


def test_an_unfinished_run_resumes_to_the_losses_of_an_unbroken_one(expected, capsys):
    assert list(logged(train("recipe.yaml")).values()) == pytest.approx(expected["losses"], abs=1e-3)
    assert "Resuming from checkpoint-2" in capsys.readouterr().err


def test_model_and_sweep_files_keep_their_meaning(expected):
    spec = resolve_model("model.yaml").spec.model_dump(mode="json")
    assert {key: spec[key] for key in expected["spec"]} == expected["spec"]
    settings = expand(load_sweep("sweep.yaml"), Path("scenes.jsonl"))
    assert [setting.name for setting in settings] == ["packed, turns=independent", "packed, turns=chain"]
    assert "Chosen on the held-out clips: packed" in format_sweep(json.loads(Path("sweep.json").read_text()))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("model/drive_leo.json", lambda: resolve_model("model")),
        ("run/run.json", lambda: train("recipe.yaml")),
        ("recipe.yaml", lambda: load_recipe("recipe.yaml")),
        ("model.yaml", lambda: resolve_model("model.yaml")),
        ("sweep.yaml", lambda: load_sweep("sweep.yaml")),
    ],
)
def test_a_later_version_is_refused(expected, name, read):
    text = Path(name).read_text()
    Path(name).write_text(
        text.replace('"version": 1', '"version": 99', 1).replace("version: 1", "version: 99")
    )
    with pytest.raises(DriveLeoError, match="upgrade drive-leo"):
        read()
