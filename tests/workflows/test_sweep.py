import csv
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from drive_leo.apps.cli import app
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.comparison import compare
from drive_leo.evaluation.scoring import score
from drive_leo.launch.signals import Stopped
from drive_leo.presets import shipped_names
from drive_leo.scenes import read_scenes
from drive_leo.training.callbacks import Display
from drive_leo.workflows.sweep import run as sweeping
from drive_leo.workflows.sweep import sweep
from drive_leo.workflows.sweep.file import expand, load_sweep
from drive_leo.workflows.sweep.table import format_sweep
from tests.tiny import make_scenes, write_yaml
from tests.training.helpers import logged, rewind

pytestmark = pytest.mark.xdist_group("sweep")


@pytest.fixture(scope="module")
def sweep_file(tiny_model, tmp_path_factory):
    """One setting learns the colours, and the other learns too slowly to."""
    folder = tmp_path_factory.mktemp("sweep")
    settings = {"model": tiny_model, "lora_rank": 0, "device": "cpu", "max_steps": 30, "save_steps": 20}
    return write_yaml(
        folder / "sweep.yaml",
        settings=settings | {"logging_steps": 1, "batch_size": 3, "model.frames": 1, "model.max_tiles": 1},
        data=make_scenes(folder / "train", [1] * 15),
        held_out=0.4,
        benchmark=make_scenes(folder / "benchmark", [1] * 6, seed=1),
        grid={"learning_rate": [1e-7, 1e-2]},
        seeds=[0, 1],
        metric="match",
        output=str(folder / "out"),
    )


@pytest.fixture(scope="module")
def result(sweep_file):
    return sweep(sweep_file)


def runs_of(sweep_file, pattern):
    return sorted((Path(sweep_file).parent / "out" / "runs").glob(pattern))


def test_the_table_holds_what_score_gives_for_each_run(sweep_file, result):
    slow, fast = result["rows"]
    assert result["chosen"] == fast["name"] == "learning_rate=0.01"
    for part in ("held_out", "benchmark"):
        alone = [score(path, metrics="match")["match"] for path in runs_of(sweep_file, f"*0.01/*/{part}.csv")]
        assert fast[part]["by_seed"] == pytest.approx(alone)
        assert fast[part]["score"]["value"] == pytest.approx(sum(alone) / 2)
        assert fast[part]["against_first"]["value"] == pytest.approx(
            fast[part]["score"]["value"] - slow[part]["score"]["value"]
        )
        assert fast[part]["against_first"]["low"] > 0
    assert all(value > 0 for value in fast["cost"].values())
    with open(Path(sweep_file).parent / "out" / "sweep.csv", encoding="utf-8-sig") as file:
        assert [row["chosen"] for row in csv.DictReader(file)] == ["no", "yes"]


def test_seeds_differ_and_held_out_clips_are_never_trained_on(sweep_file, result):
    first, second = runs_of(sweep_file, "*0.01/*/model")
    assert logged(first) != logged(second)
    (source,) = json.loads((first / "run.json").read_text())["recipe"]["data"]
    trained = {scene.id for scene in read_scenes(source["path"])}
    held_out = {scene.id for scene in read_scenes(result["parts"]["held_out"]["references"]["path"])}
    assert (len(trained), len(held_out), len(trained | held_out)) == (9, 6, 15)


def test_one_seed_gives_the_interval_that_compare_gives(sweep_file, result):
    gain = sweep(sweep_file, ["seeds=1"])["rows"][1]["benchmark"]["against_first"]
    fast, slow = runs_of(sweep_file, "*/seed-1/benchmark.csv")
    paired = compare(slow, fast, metrics="match")["match"]
    assert [gain["value"], gain["low"], gain["high"]] == pytest.approx(
        [paired["difference"], paired["low"], paired["high"]]
    )


def test_an_interrupted_sweep_goes_on_and_retrains_nothing_finished(sweep_file, result):
    *finished, broken = runs_of(sweep_file, "*/*/model")
    stamps = [(run / "drive_leo.json").stat().st_mtime_ns for run in finished]
    rewind(broken, 20)
    for path in broken.parent.glob("*.*"):
        path.unlink()
    again = CliRunner().invoke(app, ["sweep", sweep_file, "--json"])
    assert "Resuming from checkpoint-20" in again.stderr
    assert [row["benchmark"] for row in json.loads(again.stdout)["rows"]] == [
        row["benchmark"] for row in result["rows"]
    ]
    assert stamps == [(run / "drive_leo.json").stat().st_mtime_ns for run in finished]


def test_the_benchmark_has_no_say_in_the_choice(sweep_file, result, tmp_path):
    """On a benchmark whose references are the slow setting's own answers, that setting wins, unchosen."""
    out = Path(shutil.copytree(Path(sweep_file).parent / "out", Path(sweep_file).parent / "copy"))
    with open(next(out.glob("runs/*1e-07/seed-0/benchmark.csv"))) as file:
        answers = {row["segment_id"]: row["answer"] for row in csv.DictReader(file)}
    benchmark = Path(load_sweep(sweep_file).benchmark)
    scenes = [json.loads(line) for line in benchmark.read_text().splitlines()]
    for scene in scenes:
        scene["questions"][0]["answers"] = [answers[scene["id"]]]
    rigged = benchmark.with_name("rigged.jsonl")
    rigged.write_text("\n".join(map(json.dumps, scenes)))
    for path in out.glob("runs/*/*/benchmark*"):
        path.unlink()
    again = sweep(sweep_file, {"output": out, "benchmark": rigged, "seeds": 0})
    assert again["rows"][1]["benchmark"]["against_first"]["value"] < 0
    assert again["chosen"] == "learning_rate=0.01"


def test_a_metric_of_ones_own_in_which_lower_is_better_chooses_the_lowest(sweep_file, result, tmp_path):
    code = "def errs(question, references, answer):\n    return answer not in references\n"
    (tmp_path / "mine.py").write_text(f"{code}errs.lower_is_better = True")
    again = sweep(sweep_file, {"metric": f"{tmp_path}/mine.py:errs"})
    assert again["rows"][1]["held_out"]["against_first"]["high"] < 0
    assert again["chosen"] == result["chosen"]
    assert format_sweep(again).startswith("errs, lower is better")


def test_earlier_stages_share_the_design_and_hand_on_their_weights(sweep_file, tiny_scenes, tmp_path):
    quick = {"max_steps": 1, "deepspeed": None, "device": "cpu", "batch_size": 2}
    changes = {"before": [{"recipe": "align-8b", "data": tiny_scenes, "settings": quick}], "seeds": 0}
    changes |= {"grid": {"model.merge": ["channel"]}, "settings.max_steps": 1, "output": tmp_path}
    sweep(sweep_file, changes)
    (run,) = tmp_path.glob("runs/*/seed-0")
    first = json.loads((run / "stage-1" / "drive_leo.json").read_text())
    assert first["spec"]["merge"] == "channel"
    assert (
        json.loads((run / "model" / "run.json").read_text())["identity"]["start_weights"] == first["weights"]
    )


@pytest.mark.parametrize("during", ["the last step", "answering"])
def test_sigterm_stops_a_sweep_which_goes_on_after_its_data_has_moved(
    sweep_file, tmp_path, monkeypatch, during
):
    def terminate(*_, **__):
        os.kill(os.getpid(), signal.SIGTERM)

    data, benchmark = make_scenes(tmp_path / "a", [1] * 5), make_scenes(tmp_path / "a" / "b", [1] * 2, seed=1)
    same = {"settings.max_steps": 1, "seeds": 0, "output": tmp_path / "out"}
    before = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(
            *{"the last step": (Display, "on_step_begin"), "answering": (sweeping, "predict")}[during],
            terminate,
        )
        with pytest.raises(Stopped, match="same command"):
            sweep(sweep_file, same | {"data": data, "benchmark": benchmark})
    assert signal.getsignal(signal.SIGTERM) == before
    (finished,) = tmp_path.glob("out/runs/*/*/model/drive_leo.json")
    stamp, moved = finished.stat().st_mtime_ns, (tmp_path / "a").rename(tmp_path / "moved")
    result = sweep(
        sweep_file, same | {"data": moved / "scenes.jsonl", "benchmark": moved / "b" / "scenes.jsonl"}
    )
    assert (len(result["rows"]), finished.stat().st_mtime_ns) == (2, stamp)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"model.merge": ["append", "zip"]}}, "In the setting 'model.merge=zip'"),
        ({"grid": {"learnig_rate": [1]}}, "nearest known one is 'learning_rate'"),
        ({"grid": {"seed": [1, 2]}}, "the sweep's seeds"),
        ({"grid": {}}, "nothing to compare"),
        ({"grid": {"epochs": [1, 1]}}, "list it once"),
        ({"grid": {key: list(range(1, 12)) for key in "abc"}}, "limit is 1,000"),
        ({"held_out": 15}, "between 0 and 1"),
        ({"metric": "balanced_choice"}, "cannot be scored by metric=balanced_choice"),
        ({"metric": "lingo_judge", "judge": "/no/such/judge"}, "cannot be loaded"),
        ({"seed": 1}, "nearest known one is 'seeds'"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_training(sweep_file, tmp_path, change, message):
    with pytest.raises(DriveLeoError, match=message):
        sweep(sweep_file, change | {"output": tmp_path})
    assert not (tmp_path / "runs").exists()


def test_the_benchmark_cannot_stand_in_for_held_out_clips(sweep_file, tmp_path):
    with pytest.raises(DriveLeoError, match="shares a frame with held_out"):
        sweep(sweep_file, {"held_out": load_sweep(sweep_file).benchmark, "output": tmp_path})


def test_another_split_is_refused_once_runs_exist(sweep_file, result):
    with pytest.raises(DriveLeoError, match="held_out changed"):
        sweep(sweep_file, ["held_out=0.2"])


def test_shipped_sweeps_expand():
    expanded = {name: expand(load_sweep(name, ["data=x"]), Path("x")) for name in shipped_names("sweeps")}
    assert [setting.runs[0].stages[0].model_settings for setting in expanded["leo-table6"]] == [
        {},
        {"fusion": "pre"},
        {"merge": "append"},
        {"merge": "channel"},
        {"tiling": "none"},
    ]
