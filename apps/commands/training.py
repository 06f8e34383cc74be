"""Commands that make a model: train and sweep."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from drive_leo.errors import DriveLeoError
from drive_leo.presets import shipped_folder, shipped_names

from . import launching, options

app = typer.Typer()

Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Settings to change, such as data=train.jsonl.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _recipes() -> str:
    """Each shipped recipe with the comment that opens its file."""
    lines = ["\b", "Shipped recipes:"]
    for name in shipped_names("recipes"):
        text = (shipped_folder("recipes") / f"{name}.yaml").read_text(encoding="utf-8")
        lines.append(f"  {name:<24}{text.splitlines()[0].removeprefix('# ')}")
    return "\n".join(lines)


@app.command(epilog=_recipes())
@options.grouped(torchrun=launching.torchrun_flags)
def train(
    recipe: Annotated[str, typer.Argument(help="A shipped recipe, as listed below, or a YAML file.")],
    overrides: Overrides = None,
    nproc: Annotated[
        int, typer.Option("--nproc", "--nproc-per-node", min=1, help="Processes a machine.")
    ] = 1,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or mps.")] = None,
    dtype: Annotated[str | None, typer.Option(help="auto (bf16 on a GPU, else fp32), fp32 or bf16.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the run and print its cost.")] = False,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="With --dry-run: say whether it fits, or what to change."),
    ] = None,
    gpu_tflops: Annotated[
        float | None,
        typer.Option(metavar="RATE", help="With --dry-run: what a GPU sustains.  [default: 400, an H100]"),
    ] = None,
    rehearse: Annotated[
        bool,
        typer.Option("--rehearse", help="Measure the heaviest steps, a save and a resume; keep nothing."),
    ] = False,
    slurm: launching.Slurm = False,
    cpus: launching.Cpus = None,
    sbatch: launching.Sbatch = None,
    nnodes: launching.Nnodes = 1,
    *,
    torchrun: dict[str, str],
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model by a recipe, or go on from its last checkpoint."""
    from drive_leo.training.recipe import as_overrides, load_recipe

    settings = as_overrides(overrides or ()) | _given(device=device, dtype=dtype)
    load_recipe(recipe, settings)  # A mistyped key is refused before torch is imported.
    card = _given(gpu_memory=gpu_memory, gpu_tflops=gpu_tflops)
    if card and not dry_run:
        raise DriveLeoError("--gpu-memory and --gpu-tflops are for planning; add --dry-run.")
    if (cpus or sbatch) and not slurm:
        raise DriveLeoError("--cpus and --sbatch go in a job's script; add --slurm.")
    if dry_run and rehearse:
        raise DriveLeoError("--dry-run estimates and --rehearse measures; give one at a time.")
    # DeepSpeed logs to standard output, even when it is only imported.
    with redirect_stdout(sys.stderr):
        if dry_run:
            from drive_leo.training.planning import dry_run as planning

            result = planning.dry_run(recipe, settings, ranks=nproc * nnodes, nnodes=nnodes, **card)
            text = planning.format_dry_run(result)
        elif slurm:
            from drive_leo.training.planning.slurm import write_sbatch

            script = write_sbatch(
                recipe,
                settings,
                nproc=nproc,
                nnodes=nnodes,
                cpus=cpus,
                options=sbatch or (),
                rehearse=rehearse,
            )
            result, text = {"script": str(script)}, f"Wrote {script}; submit it with sbatch."
        elif rehearse:
            from drive_leo.training.planning import rehearsal

            result = rehearsal.rehearse(recipe, settings, nproc=nproc, nnodes=nnodes, torchrun=torchrun)
            text = rehearsal.format_rehearsal(result)
        else:
            from drive_leo.training import launch

            folder = launch.train(recipe, settings, nproc=nproc, nnodes=nnodes, torchrun=torchrun)
            result, text = {"output": str(folder)}, f"The model is in {folder}; pass that folder as --model."
            if (folder / "best").is_dir():
                result["best"] = str(folder / "best")
                text += f" The best on the validation file is in {result['best']}."
    print(json.dumps(result, indent=2) if as_json else text)
    if problems := result.get("problems"):
        raise DriveLeoError(" ".join(problems))


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(help="A shipped sweep, such as leo-table6, or a YAML file.")],
    overrides: Overrides = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes for each run.")] = 1,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace tables and answers that were edited, or are another's."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train and evaluate a grid of settings, and write one table. It goes on after an interruption."""
    with redirect_stdout(sys.stderr):
        from drive_leo.workflows.sweep import run as sweeping
        from drive_leo.workflows.sweep.table import format_sweep

        result = sweeping.sweep(file, overrides or (), nproc=nproc, overwrite=overwrite)
    print(json.dumps(result, indent=2) if as_json else format_sweep(result))
