"""Commands that make a model: train and sweep."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

app = typer.Typer()

Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Settings to change, such as data=train.jsonl.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _torchrun_flag(name: str) -> typer.models.OptionInfo:
    spellings = (f"--{name}", f"--{name.replace('-', '_')}")
    option: typer.models.OptionInfo = typer.Option(*spellings, help="Passed to torchrun.")
    return option


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A shipped recipe, such as lingoqa-small, or a YAML file.")],
    overrides: Overrides = None,
    nproc: Annotated[
        int, typer.Option("--nproc", "--nproc-per-node", min=1, help="Processes a machine.")
    ] = 1,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or mps.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the run and print its cost.")] = False,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Write an sbatch script instead of running.")
    ] = False,
    nnodes: Annotated[int, typer.Option(min=1, help="Machines; run the same command on each.")] = 1,
    node_rank: Annotated[str | None, _torchrun_flag("node-rank")] = None,
    master_addr: Annotated[str | None, _torchrun_flag("master-addr")] = None,
    master_port: Annotated[str | None, _torchrun_flag("master-port")] = None,
    local_addr: Annotated[str | None, _torchrun_flag("local-addr")] = None,
    rdzv_backend: Annotated[str | None, _torchrun_flag("rdzv-backend")] = None,
    rdzv_endpoint: Annotated[str | None, _torchrun_flag("rdzv-endpoint")] = None,
    rdzv_id: Annotated[str | None, _torchrun_flag("rdzv-id")] = None,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model by a recipe, or go on from its last checkpoint."""
    from drive_leo.training.recipe import as_overrides, load_recipe

    settings = as_overrides(overrides or ()) | ({"device": device} if device else {})
    resolved = load_recipe(recipe, settings)  # A mistyped key is refused before torch is imported.
    flags = {
        "node-rank": node_rank,
        "master-addr": master_addr,
        "master-port": master_port,
        "local-addr": local_addr,
        "rdzv-backend": rdzv_backend,
        "rdzv-endpoint": rdzv_endpoint,
        "rdzv-id": rdzv_id,
    }
    # DeepSpeed logs to standard output, even when it is only imported.
    with redirect_stdout(sys.stderr):
        if dry_run:
            from drive_leo.training import dry_run as planning

            result = planning.dry_run(recipe, settings, ranks=nproc * nnodes)
            text = planning.format_dry_run(result)
        elif slurm:
            from drive_leo.training.slurm import write_sbatch

            result = {"script": str(write_sbatch(recipe, settings, nproc=nproc, nnodes=nnodes))}
            text = f"Wrote {result['script']}; submit it with sbatch."
        else:
            from drive_leo.training import launch

            given = {flag: value for flag, value in flags.items() if value is not None}
            result = {"output": str(launch.train(resolved, nproc=nproc, nnodes=nnodes, torchrun=given))}
            text = f"The model is in {result['output']}; pass that folder as --model."
    print(json.dumps(result, indent=2) if as_json else text)


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(help="A shipped sweep, such as leo-table6, or a YAML file.")],
    overrides: Overrides = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes for each run.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Train and evaluate a grid of settings, and write one table. It goes on after an interruption."""
    with redirect_stdout(sys.stderr):
        from drive_leo.workflows import sweep as sweeping
        from drive_leo.workflows.sweep_table import format_sweep

        result = sweeping.sweep(file, overrides or (), nproc=nproc)
    print(json.dumps(result, indent=2) if as_json else format_sweep(result))
