"""`train --slurm`: a job for a run, which asks for what the dry run estimates."""

from collections.abc import Sequence
from pathlib import Path

from drive_leo.launch.sbatch import write_script
from drive_leo.storage.files import StrPath, write_text
from drive_leo.training.planning.dry_run import dry_run
from drive_leo.training.planning.memory import on_a_gpu
from drive_leo.training.recipe import Overrides, as_overrides, load_recipe

MEMORY_MARGIN = 1.25


def write_sbatch(
    recipe: StrPath,
    overrides: Overrides = (),
    *,
    nproc: int = 1,
    nnodes: int = 1,
    cpus: int | None = None,
    options: Sequence[str] = (),
    rehearse: bool = False,
) -> Path:
    """Write `train.sbatch`, or `rehearse.sbatch`, in the run's folder, for the recipe as it resolves now.

    `cpus` is one machine's, and `options` are more for sbatch.
    """
    overrides = as_overrides(overrides)
    resolved = load_recipe(recipe, overrides)
    plan = dry_run(recipe, overrides, ranks=nproc * nnodes, nnodes=nnodes, elsewhere=True)
    folder, name = Path(resolved.output), "rehearse" if rehearse else "train"
    recipe_path = folder.absolute() / f".{'rehearse' if rehearse else 'sbatch'}-recipe.yaml"
    script = write_script(
        folder / f"{name}.sbatch",
        ["train", str(recipe_path), *["--rehearse"] * rehearse],
        saves=folder / "checkpoint-*",
        memory=MEMORY_MARGIN * plan["host_memory"],
        gpus=on_a_gpu(resolved),
        nproc=nproc,
        nnodes=nnodes,
        cpus=cpus,
        options=options,
    )
    write_text(recipe_path, resolved.as_yaml())
    return script
