"""The sbatch script. Slurm's three commands are played by scripts that note what they were asked."""

import os
import signal
import subprocess
import time

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.training.planning.dry_run import dry_run
from drive_leo.training.planning.slurm import write_sbatch
from drive_leo.training.recipe import load_recipe


def directives(script):
    return [line.removeprefix("#SBATCH ") for line in script.read_text().splitlines() if "#SBATCH" in line]


def test_the_job_asks_for_what_the_run_needs_unless_the_user_says_otherwise(settings, tmp_path):
    on_cpu = settings | {"output": tmp_path}
    ours = directives(write_sbatch("lingoqa-small", on_cpu, nproc=2))
    (memory,) = (int(line[6:-1]) for line in ours if line.startswith("--mem="))
    assert memory * 2**30 > dry_run("lingoqa-small", on_cpu, ranks=2)["host_memory"]
    assert {"--cpus-per-task=8", "--requeue"} <= set(ours)
    assert not any("gpu" in line for line in ours)

    on_gpus = on_cpu | {"device": "auto"}
    assert "--gpus-per-node=2" in directives(write_sbatch("lingoqa-small", on_gpus, nproc=2))
    options = ["time=4:00:00", "-p big --gres=gpu:h100:2", "--mem-per-cpu=8G", "comment='a b'"]
    theirs = directives(write_sbatch("lingoqa-small", on_gpus, nproc=2, cpus=3, options=options))
    assert theirs[-4:] == ["--time=4:00:00", options[1], options[2], "'--comment=a b'"]
    assert "--cpus-per-task=3" in theirs
    assert not any(line.startswith(("--mem=", "--gpus")) for line in theirs)
    for option, message in (("-N2", "--nnodes"), ("comment='a\nb'", "line break")):
        with pytest.raises(DriveLeoError, match=message):
            write_sbatch("lingoqa-small", on_cpu, options=[option])


@pytest.mark.parametrize(
    ("event", "saves", "requeued"),
    [
        (None, False, False),
        ("time", True, True),
        ("time", False, False),
        ("pre-empted", False, True),
        ("cancelled", True, False),
    ],
)
def test_the_script_requeues_when_that_can_help(settings, tmp_path, event, saves, requeued):
    run = tmp_path / "a run; $(x)"
    script = write_sbatch("lingoqa-small", settings | {"output": run}, nproc=4, nnodes=2)
    save = 'mkdir "$RUN/checkpoint-1"; ' * saves
    waiting = f"trap 'sleep 0.2; {save}echo stopped >> calls; exit 1' TERM; echo $$ > pid; "
    waiting += "for i in $(seq 600); do sleep 0.1; done"
    preempted = "2026-01-01T00:00:00" if event == "pre-empted" else "None"
    commands = {
        "srun": 'printf "%s\\n" "$@" > words; ' + (waiting if event else "true"),
        "scancel": "kill -TERM $(cat pid)",
        "scontrol": f"case $2 in hostnames) echo node1; echo node2;; job) echo PreemptTime={preempted};; "
        '*) echo "$@" >> calls;; esac',
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\ncd {tmp_path}\n{text}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42", "SLURM_CPUS_PER_TASK": "16"}
    job = subprocess.Popen(["bash", script], env=os.environ | slurm | {"RUN": str(run)})
    if event:
        while not ((tmp_path / "pid").exists() and (tmp_path / "pid").read_text()) and job.poll() is None:
            time.sleep(0.05)
        job.send_signal(signal.SIGUSR1 if event == "time" else signal.SIGTERM)
        if event != "time":
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)
    assert job.wait(60) == int(bool(event))
    words = (tmp_path / "words").read_text().splitlines()
    assert (words[0], load_recipe(words[6]).output) == ("--cpus-per-task=16", str(run))
    meeting = "--rdzv-backend c10d --rdzv-id 42 --rdzv-endpoint node1:20042"
    assert " ".join(words[7:]) == f"--nproc 4 --nnodes 2 {meeting}"
    calls = tmp_path / "calls"
    assert (calls.read_text() if event else "") == "stopped\n" * bool(event) + "requeue 42\n" * requeued
