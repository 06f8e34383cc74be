"""Commands that run a model: ask, predict and evaluate."""

from pathlib import Path
from typing import Annotated

import typer

from drive_leo.errors import DriveLeoError

from . import options
from .scoring import show

app = typer.Typer()

Scenes = Annotated[Path, typer.Argument(metavar="SCENES", help="A scene file made by `drive-leo prepare`.")]
Control = Annotated[
    str | None,
    typer.Option(
        metavar="blind|shuffled|last-frame",
        help="Show no frames, another scene's frames, or the last frame alone.",
    ),
]
VisualContribution = Annotated[
    bool,
    typer.Option("--visual-contribution", help="Also measure how much the frames add to each answer's odds."),
]
LatinSquare = Annotated[
    bool,
    typer.Option("--latin-square", help="Also ask each scene's questions as a conversation, in many orders."),
]
SkipBad = Annotated[
    bool,
    typer.Option("--skip-bad", help="Go on past unreadable frames and overlong questions, and list them."),
]
Nproc = Annotated[int, typer.Option(help="Share the scenes among this many processes, a GPU each.")]


def _method(
    control: Control = None,
    visual_contribution: VisualContribution = False,
    latin_square: LatinSquare = False,
    skip_bad: SkipBad = False,
    nproc: Nproc = 1,
) -> options.Values:
    return locals()


@app.command()
@options.grouped(settings=options.settings_from)
def ask(
    media: Annotated[
        list[Path], typer.Argument(metavar="IMAGES...", help="Images in time order, or a video.")
    ],
    questions: Annotated[list[str], typer.Option("--question", "-q", help="Give it once for each question.")],
    at: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The moment in a video.  [default: its end]")
    ] = None,
    *,
    model: options.Model = options.DEFAULT_MODEL,
    device: options.Device = "auto",
    settings: options.Values,
    as_json: options.AsJson = False,
) -> None:
    """Ask questions about images or a video."""
    from drive_leo.progress import notify
    from drive_leo.workflows.ask import ask as run

    answers = run(media, questions, model, at=at, device=device, settings=settings)
    pairs = [{"question": q, "answer": answer.text} for q, answer in zip(questions, answers, strict=True)]
    if as_json:
        options.print_json(pairs)
    else:
        print("\n\n".join(f"Q: {pair['question']}\nA: {pair['answer']}" for pair in pairs))
    if any(answer.cut_short for answer in answers):
        notify("An answer was cut short; --max-new-tokens allows longer ones.")


@app.command()
@options.grouped(method=_method, settings=options.settings_from)
def predict(
    scenes: Scenes,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="The answers, in LingoQA's official columns.")
    ] = None,
    *,
    model: options.Model = options.DEFAULT_MODEL,
    table: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write recording, time, question, answer and P(yes) here."),
    ] = None,
    method: options.Values,
    device: options.Device = "auto",
    settings: options.Values,
) -> None:
    """Answer every question in a scene file. Run it again to go on where it stopped."""
    from drive_leo.workflows.predict import predict as run

    if out is None:
        if table is None:
            raise DriveLeoError("There is nowhere to write the answers; give --out FILE.csv or --table FILE.")
        out = table.parent / f"{table.stem}.predictions.csv"
    answers = run(scenes, model, out, table=table, device=device, settings=settings, **method)
    print(f"Wrote {len(answers):,} answers to {out}" + (f" and {table}" if table else ""))


@app.command()
@options.grouped(method=_method, settings=options.settings_from)
def evaluate(
    scenes: Scenes,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the predictions, the result and the report.")],
    *,
    model: options.Model = options.DEFAULT_MODEL,
    metrics: options.Metrics = None,
    judge: options.Judge = None,
    method: options.Values,
    device: options.Device = "auto",
    settings: options.Values,
    as_json: options.AsJson = False,
) -> None:
    """Predict, score and report in one step."""
    from drive_leo.evaluation.results import format_result
    from drive_leo.workflows.evaluate import evaluate as run

    show(
        lambda: run(
            scenes, model, out, metrics=metrics, judge=judge, device=device, settings=settings, **method
        ),
        lambda result: f"{format_result(result)}\n\nThe report is {out / 'report.html'}",
        as_json,
    )
