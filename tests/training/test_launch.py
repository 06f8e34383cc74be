"""Real processes: torchrun, DeepSpeed on CPU ranks, and signals."""

import importlib.util
import json
import re
import signal
import socket
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch
from typer.testing import CliRunner

from drive_leo.apps.cli import app
from drive_leo.checkpoints.loading import ModelSource, load_model, resolve_model
from drive_leo.errors import DriveLeoError
from drive_leo.launch.ranks import run_ranks
from drive_leo.training.job import prepare_job
from drive_leo.training.launch import run_recipe, train
from drive_leo.training.recipe import load_recipe
from drive_leo.training.run_folder import RunFolder
from drive_leo.workflows.predict import predict
from tests import bases, places, tiny
from tests.model.helpers import TINY_ROSE
from tests.training import on_ranks, rewards
from tests.training.helpers import command, logged

needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"
)
on_the_pair = pytest.mark.xdist_group("a pair of ranks")

# Several micro-batches a step, and not as many on each rank.
UNEVEN = {"micro_batch_tokens": 110, "gradient_checkpointing": True}
QWENS = bases.QWENS


def assert_same_run(run, reference, scenes):
    for key in ("loss", "eval_loss", "grad_norm", "eval_match"):
        assert logged(run, key) == pytest.approx(logged(reference, key), abs=2e-4)
    ours, theirs = (predict(scenes, each, f"{run}-{n}.csv") for n, each in enumerate((run, reference)))
    assert [row.answer for row in ours] == [row.answer for row in theirs]


def flat_weights(model):
    source = model if isinstance(model, ModelSource) else resolve_model(model)
    return torch.cat([each.flatten() for each in load_model(source).model.parameters()])


class Pair:
    """Runs that one pair of ranks has trained, by name."""

    def __init__(self, folder, settings):
        self.folder, self.settings, self.recipes, self.jobs = folder, settings, {}, {}

    def add(self, name, changes, recipe="lingoqa-small", again_from=None):
        self.recipes[name] = load_recipe(recipe, self.settings | changes | {"output": self.folder / name})
        self.jobs[name] = prepare_job(self.recipes[name], 2), again_from

    def run(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(places.ROOT)  # Where the ranks find `tests`.
            self.found = run_ranks(partial(on_ranks.train_each, self.jobs), nproc=2)

    def in_one_process(self, name):
        alone = {"deepspeed": None, "gradient_checkpointing": False, "micro_batch_tokens": 8192}
        run_recipe(self.recipes[name].model_copy(update=alone | {"output": f"{self.folder / name}-alone"}), 1)
        return self.folder / f"{name}-alone"


@pytest.fixture(scope="module")
def pair(settings, grpo_settings, faint_run, tmp_path_factory):
    pair = Pair(tmp_path_factory.mktemp("pair"), settings)
    zero2 = UNEVEN | {"deepspeed": "zero2", "save_steps": 100, "eval_steps": 3}
    stopping = command(settings | zero2 | {"output": pair.folder / "stopped"}, "--nproc", "2")
    with subprocess.Popen(stopping, stderr=subprocess.PIPE, text=True) as launcher:
        assert any("step 1/7" in line for line in launcher.stderr)
        launcher.send_signal(signal.SIGTERM)
        pair.stopped = launcher.stderr.read(), launcher.wait()

    damaged = tiny.make_scenes(pair.folder / "damaged")
    (frame := pair.folder / "damaged" / "0-2.png").write_bytes(frame.read_bytes()[:-2000])
    pair.add("diverging", {"learning_rate": 1e30, "lora_rank": 0})
    pair.add("stopped", zero2)
    full = UNEVEN | {"lora_rank": 0, "learning_rate": 0.003, "keep_best": "match", "eval_steps": 7}
    pair.add("zero3", full | {"deepspeed": "zero3"}, again_from=3)
    rose = {f"model.{key}": value for key, value in TINY_ROSE.items()} | {"max_steps": 4}
    pair.add("rose", rose | {"deepspeed": "zero3-offload", "micro_batch_tokens": 1600}, "rose-stage3")
    for kind in QWENS:
        model = tiny.write_yaml(
            pair.folder / f"{kind}.yaml",
            base=bases.make_qwen(pair.folder / f"{kind}-base", kind),
            max_new_tokens=4,
        )
        pair.add(kind, zero2 | full | {"model": model, "max_steps": 3})
    for name in ("zero2", "zero3"):
        still = {"learning_rate": 1e-12, "projector_learning_rate": 1e-12, "max_steps": 1, "validation": None}
        pair.add(
            f"after-{name}", still | {"model": faint_run, "lora_rank": 0, "dtype": "bf16", "deepspeed": name}
        )
    pair.add("unreadable", zero2 | {"data": damaged})
    for name in ("zero1", "zero2"):
        # One step holds two questions, and without a KL term a rank may have nothing to learn.
        grpo = grpo_settings | {"turns": "independent", "validation": None, "deepspeed": name, "max_steps": 5}
        grpo |= {"kl": 0.1, "lora_rank": 0, "learning_rate": 0.003} if name == "zero2" else {"kl": 0}
        pair.add(f"grpo-{name}", grpo | UNEVEN, "grpo-small", again_from=3)
    pair.add("unrewarded", grpo | {"rewards": f"{rewards.__file__}:broken_on_one_rank"}, "grpo-small")
    pair.run()
    return pair


@needs_deepspeed
@on_the_pair
def test_zero2_saves_on_sigterm_resumes_and_matches_one_process(pair, settings, reference_run):
    (checkpoint,), (said, status) = (pair.folder / "stopped").glob("checkpoint-*"), pair.stopped
    assert status == 1
    assert f"after saving {checkpoint.name}" in said
    assert "Traceback" not in said
    assert logged(checkpoint, "seconds").items() < logged(checkpoint.parent, "seconds").items()
    assert_same_run(checkpoint.parent, reference_run, settings["data"])


@needs_deepspeed
@on_the_pair
@pytest.mark.parametrize("name", ["zero3", "rose", *QWENS])
def test_deepspeed_matches_one_process(pair, settings, name):
    """Leo in full under ZeRO-3, ROSE and its encoder offloaded, and the Qwens under ZeRO-2."""
    found = pair.found[0][name]
    assert found["sharded before the engine"] == (name not in QWENS)
    assert logged(pair.folder / name) == pytest.approx(found["losses"], abs=1e-6)
    alone = pair.in_one_process(name)
    assert_same_run(pair.folder / name, alone, settings["data"])
    start, ours, theirs = map(flat_weights, (pair.jobs[name][0].source, pair.folder / name, alone))
    assert (ours - theirs).norm() < 0.01 * (theirs - start).norm()


@needs_deepspeed
@on_the_pair
@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_in_bf16_the_masters_hold_an_earlier_stages_updates_and_positions_stay_exact(
    pair, settings, faint_run, name
):
    before, after = (
        load_model(resolve_model(each)).model.state_dict() for each in (settings["model"], faint_run)
    )
    found, key = pair.found[0][f"after-{name}"], "language_model.model.layers.0.mlp.up_proj.weight"
    update = after[key] - before[key]
    assert (found["masters"][key] - before[key].bfloat16() - update).norm() < 0.02 * update.norm()
    assert found["buffers"] == {str(torch.float32)}


@needs_deepspeed
@on_the_pair
@pytest.mark.parametrize("name", ["grpo-zero1", "grpo-zero2"])
def test_grpo_on_ranks_resumes_and_matches_one_process(pair, name):
    assert logged(pair.folder / name) == pytest.approx(pair.found[0][name]["losses"], abs=1e-6)
    alone = pair.in_one_process(name)
    for key in ("loss", "reward", "grad_norm", "no_signal", "entropy", "kl"):
        assert logged(pair.folder / name, key) == pytest.approx(logged(alone, key), abs=5e-4), key


@needs_deepspeed
@on_the_pair
def test_every_rank_stops_on_one_ranks_fault(pair):
    for found in pair.found:
        assert "not finite" in found["diverging"]
        assert "Scene 'clip0'" in found["unreadable"]
        assert re.search("At step 1.*question.*ZeroDivisionError", found["unrewarded"])


def test_a_ranks_message_is_the_launchers(monkeypatch):
    monkeypatch.chdir(places.ROOT)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(DriveLeoError, match=r"^The second rank's own message\.$"):
        run_ranks(on_ranks.fail_on_the_second_rank, nproc=2)
    assert signal.getsignal(signal.SIGTERM) == before


@needs_deepspeed
def test_the_papers_recipe_in_bf16_survives_a_kill_and_its_best_is_scored(tmp_path, capfd):
    encoders = ["base", tiny.make_encoder(tmp_path / "dinov2", "dinov2")]
    base = bases.make_internvl(tmp_path / "base")
    model = tiny.write_yaml(
        tmp_path / "mini.yaml", base=base, encoders=encoders, frames=1, max_tiles=1, max_new_tokens=4
    )
    held_out, run = tiny.make_scenes(tmp_path / "val", [2, 1], seed=1), tmp_path / "run"
    paper = {
        "model": model,
        "data": tiny.make_scenes(tmp_path / "train"),
        "validation": held_out,
        "device": "cpu",
    }
    paper |= {"batch_size": 4, "max_steps": 8, "learning_rate": 0.003, "logging_steps": 1, "save_steps": 2}
    words = command(
        paper | {"output": run, "keep_best": "loss"}, "--dtype=bf16", "--nproc=2", recipe="lingoqa-8b"
    )
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as launcher:
        assert any("step 3/8" in line for line in launcher.stderr)
        ranks = psutil.Process(launcher.pid).children()
        launcher.kill()
    assert len(ranks) == 2
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(ranks, timeout=30)[1])
    assert not RunFolder(run).finished

    def cli(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    best = json.loads(cli(*words[3:], "--json"))["best"]
    assert "Resuming from checkpoint-" in capfd.readouterr().err
    reference = train("lingoqa-8b", paper | {"output": tmp_path / "one", "deepspeed": None})
    for key in ("loss", "eval_loss"):
        assert logged(run, key) == pytest.approx(logged(reference, key), rel=0.03)
    cli("predict", held_out, "--model", best, "--dtype", "bf16", "--out", tmp_path / "p.csv")
    assert json.loads(cli("score", tmp_path / "p.csv", "--metrics", "match", "--json"))["questions"] == 3


def test_two_machines_with_more_ranks_than_scenes_match_one_process(settings, tmp_path):
    data = tiny.make_scenes(tmp_path / "data", [5])
    one_scene = settings | {"data": data, "validation": data, "max_steps": 4}
    reference = train("lingoqa-small", one_scene | {"output": tmp_path / "one"})
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"master-addr": "127.0.0.1", "master-port": str(free.getsockname()[1])}
    same = one_scene | {"output": tmp_path / "run"}
    flags = [f"--{flag}={value}" for flag, value in (meeting | {"nnodes": 2, "node-rank": 1}).items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        with subprocess.Popen(command(same, *flags)) as second:
            run = train("lingoqa-small", same, nnodes=2, torchrun=meeting | {"node-rank": "0"})
    assert second.returncode == 0
    assert_same_run(run, reference, data)


KILL_DURING_SECOND_SAVE = """
import os, runpy, signal, torch
save, calls = torch.save, []
def dying(*args, **kwargs):
    save(*args, **kwargs)
    calls.append(1)
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = dying
runpy.run_module("drive_leo.apps.cli", run_name="__main__")
"""


def test_sigkill_in_the_middle_of_a_save_loses_nothing(settings, reference_run, tmp_path, capsys):
    same = settings | {"output": tmp_path}
    killed = subprocess.run([sys.executable, "-c", KILL_DURING_SECOND_SAVE, *command(same)[3:]])
    assert killed.returncode == -signal.SIGKILL
    assert (tmp_path / ".saving" / "optimizer.pt").exists()
    train("lingoqa-small", same)
    assert "Resuming from checkpoint-3" in capsys.readouterr().err
    assert logged(tmp_path) == logged(reference_run)
