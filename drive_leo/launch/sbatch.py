"""An sbatch script for any drive-leo command that stops on SIGTERM and goes on when it is run again."""

import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.launch.ranks import SECONDS_TO_SAVE
from drive_leo.storage.files import write_text
from drive_leo.storage.outputs import claim_file

CPUS_A_RANK = 4

_SCRIPT = """\
#!/bin/bash
# Options given to sbatch overrule these.
{directives}

cd {folder} || exit
started=$(date +%s)

# Shortly before the time limit: have the run save, then queue the job again.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On pre-emption Slurm signals the run; stay alive while it saves.
trap : TERM

# Since Slurm 22.05, srun does not inherit the job's CPUs.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \\
  {command} &
run=$!
while wait "$run"; status=$?; kill -0 "$run" 2>/dev/null; do :; done
[ "$status" -eq 0 ] && exit

if scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then
  # A job that ends within its time of grace would count as failed.
  scontrol requeue "$SLURM_JOB_ID"
elif [ -n "$out_of_time" ]; then
  if [ -n "$(find {saves_in} -maxdepth 1 -name {saves} -newermt "@$started")" ]; then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "error: Time ran out before anything was saved; give the job a longer --time." >&2
  fi
fi
exit "$status"
"""

_MEETING = """ \\
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \\
  --rdzv-endpoint "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):$((20000 + SLURM_JOB_ID % 10000))\""""  # noqa: E501

_RIVALS = {
    "--job-name": ("-J",),
    "--mem": ("--mem-per-cpu", "--mem-per-gpu"),
    "--gpus-per-node": ("--gres", "--gpus", "-G", "--gpus-per-task"),
    "--cpus-per-task": ("-c",),
    "--requeue": ("--no-requeue",),
}
"""A user's option takes the place of ours of the same name, and so do these."""
_FIXED = {"--nodes": "--nnodes", "-N": "--nnodes", "--cpus-per-gpu": "--cpus"}
_FIXED |= dict.fromkeys(("--ntasks", "-n", "--ntasks-per-node"), "--nproc")


def write_script(
    script: Path,
    words: Sequence[str],
    *,
    saves: Path,
    memory: float,
    gpus: bool = True,
    nproc: int = 1,
    nnodes: int = 1,
    cpus: int | None = None,
    options: Sequence[str] = (),
    overwrite: bool = False,
) -> Path:
    """Write a job that runs `drive-leo WORDS --nproc N --nnodes N` on each machine, from the working folder.

    Several machines also get torchrun's `--rdzv-*` flags. `memory`, in bytes, and `cpus` are one machine's,
    and `options` are the user's own for sbatch. When pre-empted, the job queues itself again. It does so near
    its time limit too, if it has written what `saves` names, whose last part may be a pattern. A script
    that someone has edited is replaced only with `overwrite`.
    """
    ours = {
        "--job-name": "drive-leo",
        "--nodes": nnodes,
        "--ntasks-per-node": 1,
        **({"--gpus-per-node": nproc} if gpus else {}),
        "--cpus-per-task": cpus or CPUS_A_RANK * nproc,
        "--mem": f"{math.ceil(memory / 2**30)}G",
        "--requeue": None,
        "--open-mode": "append",
        "--signal": f"B:USR1@{SECONDS_TO_SAVE}",
    }
    theirs = list(filter(None, map(_option_words, options)))
    given = {_name(word) for line in theirs for word in line if word.startswith("-")}
    if fixed := sorted(given & _FIXED.keys()):
        raise DriveLeoError(f"--sbatch cannot set {fixed[0]}; use drive-leo's own {_FIXED[fixed[0]]}.")
    lines = [
        name if value is None else f"{name}={value}"
        for name, value in ours.items()
        if not given & {name, *_RIVALS.get(name, ())}
    ] + [shlex.join(line) for line in theirs]
    command = [
        sys.executable,
        "-m",
        "drive_leo.apps.cli",
        *words,
        "--nproc",
        str(nproc),
        "--nnodes",
        str(nnodes),
    ]
    text = _SCRIPT.format(
        directives="\n".join(f"#SBATCH {line}" for line in lines),
        folder=shlex.quote(str(Path.cwd())),
        command=shlex.join(command) + _MEETING * (nnodes > 1),
        saves_in=shlex.quote(str(saves.absolute().parent)),
        saves=shlex.quote(saves.name),
    )
    with claim_file(script, f"{words[0]} --slurm", overwrite=overwrite) as staged:
        write_text(staged, text)
    return script


def _option_words(option: str) -> list[str]:
    """`--time=4:00:00`, `-p gpu` or `partition=gpu`, as sbatch's words."""
    try:
        words = shlex.split(option)
    except ValueError:
        words = ["\n"]
    if any("\n" in word for word in words):
        raise DriveLeoError(f"--sbatch {option!r} has an open quote or a line break; mend it.")
    return [f"--{words[0]}", *words[1:]] if words and not words[0].startswith("-") else words


def _name(word: str) -> str:
    return word.partition("=")[0] if word.startswith("--") else word[:2]
