"""The command that has a teacher model answer questions."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated

import typer

from drive_leo.data_prep import commands as data_commands
from drive_leo.progress import counted, notify

from . import options
from .answering import Nproc, SkipBad
from .footage import QuestionFile, Questions

app = typer.Typer()


@app.command()
@options.grouped(settings=options.settings_from)
def label(
    scenes: data_commands.Scenes,
    model: Annotated[
        str, typer.Option(metavar="TEACHER", help="A preset, a run's folder, hf:NAME or openai:NAME.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.jsonl", help="The scenes, with their answers.")],
    texts: Questions = None,
    question_file: QuestionFile = None,
    *,
    reviewed: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The dashboard's saved answers.  [default: NAME.reviewed.jsonl]"),
    ] = None,
    skip_bad: SkipBad = False,
    nproc: Nproc = 1,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    settings: options.Values,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again an --out that holds anything but these labels.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Have a teacher model answer questions about scenes. Run it again to go on, or to take in a review."""
    from drive_leo.workflows.label import label as run

    done = run(
        scenes,
        model,
        out,
        questions=texts or (),
        question_file=question_file,
        reviewed=reviewed,
        skip_bad=skip_bad,
        nproc=nproc,
        device=device,
        dtype=dtype,
        settings=settings,
        overwrite=overwrite,
    )
    if done.unanswered:
        notify(f"note: {counted(done.unanswered, 'question')} got no answer; the same command asks again.")
    if as_json:
        options.print_json(dataclasses.asdict(done) | {"path": str(done.path)})
        return
    print(
        f"{out}: {counted(done.new, 'new answer')} from {done.teacher}. In all, {done.unreviewed:,} "
        f"model-labelled and unreviewed, {done.accepted:,} accepted, {done.written:,} not from a model."
    )
    if done.unreviewed:
        print(f"Next: review the least certain with drive-leo dashboard {shlex.quote(str(out))}")
