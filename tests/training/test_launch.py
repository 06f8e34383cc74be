"""Real processes: torchrun, DeepSpeed on CPU ranks, and signals."""

import importlib.util
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.training.launch import train
from drive_leo.workflows.predict import predict
from tests import tiny
from tests.model.helpers import TINY_ROSE
from tests.training.helpers import command, logged, rewind

needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"
)

# Several micro-batches a step, and not as many on each rank.
UNEVEN = {"micro_batch_tokens": 110, "gradient_checkpointing": True}


def assert_same_run(run, reference, scenes):
    for key in ("loss", "eval_loss", "grad_norm"):
        assert logged(run, key) == pytest.approx(logged(reference, key), abs=2e-4)
    ours, theirs = (predict(scenes, each, run.parent / f"{n}.csv") for n, each in enumerate((run, reference)))
    assert [row.answer for row in ours] == [row.answer for row in theirs]


@needs_deepspeed
def test_zero2_saves_on_sigterm_resumes_and_matches_one_process(settings, reference_run, tmp_path, capfd):
    run = tmp_path / "run"
    same = settings | UNEVEN | {"output": run, "deepspeed": "zero2", "save_steps": 100, "eval_steps": 3}
    with subprocess.Popen(command(same, "--nproc", "2"), stderr=subprocess.PIPE, text=True) as launcher:
        assert any("step 1/7" in line for line in launcher.stderr)
        launcher.send_signal(signal.SIGTERM)
        rest = launcher.stderr.read()
    (checkpoint,) = run.glob("checkpoint-*")
    assert launcher.returncode == 1
    assert f"after saving {checkpoint.name}" in rest
    assert "Traceback" not in rest
    train("lingoqa-small", same, nproc=2)
    assert f"Resuming from {checkpoint.name}" in capfd.readouterr().err
    assert_same_run(run, reference_run, settings["data"])


@needs_deepspeed
def test_zero3_trains_in_full_resumes_and_matches_one_process(settings, tmp_path):
    full = settings | {"lora_rank": 0, "learning_rate": 0.003}
    reference = train("lingoqa-small", full | {"output": tmp_path / "one"})
    same = full | UNEVEN | {"output": tmp_path / "run", "deepspeed": "zero3"}
    run = train("lingoqa-small", same, nproc=2)
    unbroken = logged(run)
    rewind(run, 3)
    assert logged(train("lingoqa-small", same, nproc=2)) == pytest.approx(unbroken, abs=1e-6)
    assert_same_run(run, reference, settings["data"])


@needs_deepspeed
def test_rose_and_its_encoder_train_under_offloaded_zero3(settings, tmp_path):
    rose = settings | {f"model.{key}": value for key, value in TINY_ROSE.items()} | {"max_steps": 4}
    reference = train("rose-stage3", rose | {"output": tmp_path / "one", "deepspeed": None})
    sharded = {"output": tmp_path / "run", "deepspeed": "zero3-offload", "micro_batch_tokens": 1600}
    assert_same_run(train("rose-stage3", rose | sharded, nproc=2), reference, settings["data"])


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


def test_one_ranks_fault_stops_all_and_a_killed_launcher_leaves_no_rank(settings, tmp_path):
    diverging = settings | {"output": tmp_path / "run", "learning_rate": 1e30, "lora_rank": 0}
    with pytest.raises(DriveLeoError, match=r"not finite.*learning_rate"):
        train("lingoqa-small", diverging, nproc=2)

    with subprocess.Popen(command(settings | {"output": tmp_path / "other"}, "--nproc", "2")) as launcher:
        while (
            len(ranks := psutil.Process(launcher.pid).children()) < 2
            or min(each.num_threads() for each in ranks) < 2
        ):
            assert launcher.poll() is None
            time.sleep(0.1)
        launcher.kill()
    _, alive = psutil.wait_procs(ranks, timeout=10)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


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
