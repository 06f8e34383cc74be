"""The command that turns a run into a checkpoint for use elsewhere: merge."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def merge(
    run: Annotated[Path, typer.Argument(help="The folder of a LoRA run.")],
    out: Annotated[Path | None, typer.Option(help="A new folder; by default RUN-merged.")] = None,
    bf16: Annotated[bool, typer.Option("--bf16", help="Save in bf16, at half the size.")] = False,
) -> None:
    """Fold a LoRA run into a plain checkpoint that needs nothing else."""
    from drive_leo.checkpoints import saving

    with redirect_stdout(sys.stderr):
        folder = saving.merge(run, out, bf16=bf16)
    print(f"The merged model is in {folder}.")
