"""The command that turns a run into a checkpoint for use elsewhere: merge."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def merge(
    run: Annotated[Path, typer.Argument(help="A run's folder, or its OWNER/NAME on the Hugging Face hub.")],
    out: Annotated[Path | None, typer.Option(help="The folder; by default RUN-merged or RUN-FORMAT.")] = None,
    bf16: Annotated[bool, typer.Option("--bf16", help="Save in bf16, at half the size.")] = False,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="transformers|peft",
            help="Write a one-encoder run as its base's own checkpoint, or as a PEFT adapter.",
        ),
    ] = None,
    base: Annotated[Path | None, typer.Option(help="Where the run's base is, if it has moved.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an --out that holds another model, or was edited.")
    ] = False,
) -> None:
    """Fold a LoRA run into a plain checkpoint, or export a run for transformers, vLLM or PEFT."""
    from drive_leo.checkpoints import exporting

    # transformers imports DeepSpeed as it saves, which would warn that it has found no GPU.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with redirect_stdout(sys.stderr):
        if format is None:
            folder = exporting.merge(run, out, bf16=bf16, base=base, overwrite=overwrite)
            said = f"The merged model is in {folder}."
        else:
            folder = exporting.export(run, out, format, bf16=bf16, base=base, overwrite=overwrite)
            said = f"The exported model is in {folder}; its README.md has the lines that load it."
    print(said)
