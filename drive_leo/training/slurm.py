"""An sbatch script for a run, which saves and requeues itself when pre-empted or out of time."""

import shlex
import sys
from pathlib import Path

from drive_leo.files import StrPath, write_text
from drive_leo.training.job import prepare_job
from drive_leo.training.launch import SECONDS_TO_SAVE
from drive_leo.training.recipe import Overrides, load_recipe
from drive_leo.training.run_folder import RunFolder

_SCRIPT = """\
#!/bin/bash
# Give the partition, account and time limit to sbatch, or add them below.
#SBATCH --job-name=drive-leo
#SBATCH --nodes={nnodes}
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node={nproc}
#SBATCH --cpus-per-task={cpus}
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@{seconds}

cd {folder} || exit
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Shortly before the time limit: have the run save, then queue the job again.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On pre-emption Slurm signals the run and requeues the job; stay alive while it saves.
trap : TERM

srun {command} \\
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \\
  --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" &
run=$!
while wait "$run"; status=$?; kill -0 "$run" 2>/dev/null; do :; done

if [ -n "$out_of_time" ] && [ "$status" -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def write_sbatch(recipe: StrPath, overrides: Overrides = (), *, nproc: int = 1, nnodes: int = 1) -> Path:
    """Write `train.sbatch` in the run's folder. It runs the recipe as it is resolved now."""
    resolved = load_recipe(recipe, overrides)
    folder = RunFolder(resolved.output)
    folder.check(prepare_job(resolved, nproc * nnodes).identity)
    recipe_path, script = folder.path.absolute() / ".sbatch-recipe.yaml", folder.path / "train.sbatch"
    write_text(recipe_path, resolved.as_yaml())
    command = [sys.executable, "-m", "drive_leo.apps.cli", "train", str(recipe_path)]
    command += ["--nproc", str(nproc), "--nnodes", str(nnodes)]
    values = {
        "folder": shlex.quote(str(Path.cwd())),
        "command": shlex.join(command),
        "seconds": SECONDS_TO_SAVE,
    }
    write_text(script, _SCRIPT.format(nnodes=nnodes, nproc=nproc, cpus=4 * nproc, **values))
    return script
