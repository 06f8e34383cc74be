"""The options of a command that can run on several machines, or through Slurm."""

from typing import Annotated

import typer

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
