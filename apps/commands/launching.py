"""The options of a command that can run on several machines, or through Slurm."""

from pathlib import Path
from typing import Annotated

import typer

from drive_leo.errors import DriveLeoError

from . import options

Nnodes = Annotated[int, typer.Option("--nnodes", min=1, help="Machines; run the same command on each.")]
Slurm = Annotated[bool, typer.Option("--slurm", help="Write an sbatch script instead of running.")]
Cpus = Annotated[
    int | None, typer.Option("--cpus", min=1, help="With --slurm: CPUs a machine.  [default: 4 a process]")
]
Sbatch = Annotated[
    list[str] | None,
    typer.Option(
        "--sbatch", metavar="OPTION", help="With --slurm: one more for sbatch, as --sbatch time=4:00:00."
    ),
]


def _torchrun_flag(name: str) -> typer.models.OptionInfo:
    spellings = (f"--{name}", f"--{name.replace('-', '_')}")
    option: typer.models.OptionInfo = typer.Option(*spellings, help="Passed to torchrun.")
    return option


def torchrun_flags(
    node_rank: Annotated[str | None, _torchrun_flag("node-rank")] = None,
    master_addr: Annotated[str | None, _torchrun_flag("master-addr")] = None,
    master_port: Annotated[str | None, _torchrun_flag("master-port")] = None,
    local_addr: Annotated[str | None, _torchrun_flag("local-addr")] = None,
    rdzv_backend: Annotated[str | None, _torchrun_flag("rdzv-backend")] = None,
    rdzv_endpoint: Annotated[str | None, _torchrun_flag("rdzv-endpoint")] = None,
    rdzv_id: Annotated[str | None, _torchrun_flag("rdzv-id")] = None,
) -> dict[str, str]:
    """For `options.grouped`: the flags that were given, as `run_ranks` takes them."""
    return {name.replace("_", "-"): value for name, value in locals().items() if value is not None}


def slurm_flags(slurm: Slurm = False, cpus: Cpus = None, sbatch: Sbatch = None) -> options.Values:
    """For `options.grouped`: empty without --slurm."""
    if not slurm and (cpus or sbatch):
        raise DriveLeoError("--cpus and --sbatch go into an sbatch script; give --slurm too.")
    return {"cpus": cpus, "options": sbatch or ()} if slurm else {}


def write_sbatch(
    context: typer.Context, script: Path, saves: Path, settings: options.Values, slurm: options.Values
) -> None:
    """Write a job that runs the command as it was typed, with its --model, --device, --nproc and --nnodes."""
    from drive_leo.workflows import engines

    given, words, arguments = context.params, [str(context.command.name)], []
    for option in context.command.params:
        flag, value = option.opts[0], given[str(option.name)]
        if value == option.default or option.name in ("slurm", "cpus", "sbatch", "nproc", "nnodes"):
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            if option.param_type_name == "argument":
                arguments.append(str(Path(each).absolute()) if Path(each).exists() else str(each))
            elif isinstance(each, bool):
                words.append(flag if each else option.secondary_opts[0])
            else:
                words.append(f"{max(option.opts, key=len)}={each}")
    ranks = {name: given[name] for name in ("model", "device", "nproc", "nnodes")}
    ranks["overwrite"] = given.get("overwrite", False)
    engines.write_sbatch(script, words + arguments, settings=settings, saves=saves, **ranks, **slurm)
    if given.get("as_json"):
        options.print_json({"script": str(script)})
    else:
        print(f"Wrote {script}; submit it with sbatch.")
