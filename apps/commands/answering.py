"""Commands that run a model: ask, predict and evaluate."""

from pathlib import Path
from typing import Annotated

import typer

from drive_leo.errors import DriveLeoError

from . import launching, options
from .scoring import show

app = typer.Typer()

_ANOTHER_MACHINE_WRITES = "This machine's share is answered; the first rank's machine writes the files."

Scenes = Annotated[Path, typer.Argument(metavar="SCENES", help="A scene file made by `drive-leo prepare`.")]
Control = Annotated[
    str | None,
    typer.Option(
        metavar="blind|shuffled|last-frame|no-state",
        help="Show no frames, another scene's frames, the last frame alone, or no state of the car.",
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
Nproc = Annotated[int, typer.Option(help="Share the scenes among this many processes a machine, a GPU each.")]


def _method(
    control: Control = None,
    visual_contribution: VisualContribution = False,
    latin_square: LatinSquare = False,
    skip_bad: SkipBad = False,
    overwrite: options.Overwrite = False,
    nproc: Nproc = 1,
    nnodes: launching.Nnodes = 1,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> options.Values:
    return locals()


def _write_script(
    context: typer.Context, script: Path, out: Path, settings: options.Values, slurm: options.Values
) -> None:
    from drive_leo.scenes import read_scenes
    from drive_leo.workflows.predict.run import check_arguments

    given = context.params
    check_arguments(given["scenes"], out, given.get("table"), given["control"])
    read_scenes(given["scenes"])
    launching.write_sbatch(context, script, out, settings, slurm)


_answering_options = options.grouped(
    method=_method,
    settings=options.settings_from,
    slurm=launching.slurm_flags,
    torchrun=launching.torchrun_flags,
)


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
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="The car's state, such as speed_mps=8.1: once for each key, or as JSON."
        ),
    ] = None,
    *,
    model: options.Model = options.DEFAULT_MODEL,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    settings: options.Values,
    as_json: options.AsJson = False,
) -> None:
    """Ask questions about images or a video."""
    from drive_leo.workflows.ask import ask as run
    from drive_leo.workflows.predict.answering import as_prediction, note_flaws

    told = options.parse_pairs("--state", state or ()) or None
    answers = run(media, questions, model, at=at, state=told, device=device, dtype=dtype, settings=settings)
    said = [
        {"question": question, "answer": answer.text}
        | ({"reasoning": answer.reasoning} if answer.reasoning else {})
        | ({"cut_short": True} if answer.reasoning and answer.cut_short else {})
        for question, answer in zip(questions, answers, strict=True)
    ]
    if as_json:
        options.print_json(said)
    else:
        heads = {"question": "Q", "reasoning": "Reasoning", "answer": "A"}
        blocks = (
            "\n".join(f"{head}: {each[key]}" for key, head in heads.items() if key in each) for each in said
        )
        print("\n\n".join(blocks))
    note_flaws(list(map(as_prediction, answers)))


@app.command()
@_answering_options
def predict(
    context: typer.Context,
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
    settings: options.Values,
    slurm: options.Values,
    torchrun: options.Values,
) -> None:
    """Answer every question in a scene file. Run it again to go on where it stopped."""
    from drive_leo.progress import counted
    from drive_leo.workflows.predict import predict as run

    if out is None:
        if table is None:
            raise DriveLeoError("There is nowhere to write the answers; give --out FILE.csv or --table FILE.")
        out = table.parent / f"{table.stem}.predictions.csv"
    if slurm:
        _write_script(context, out.parent / f"{out.stem}.sbatch", out, settings, slurm)
    elif answers := run(scenes, model, out, table=table, settings=settings, torchrun=torchrun, **method):
        print(f"Wrote {counted(len(answers), 'answer')} to {out}" + (f" and {table}" if table else ""))
    else:
        print(_ANOTHER_MACHINE_WRITES)


@app.command()
@_answering_options
def evaluate(
    context: typer.Context,
    scenes: Scenes,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the predictions, the result and the report.")],
    *,
    model: options.Model = options.DEFAULT_MODEL,
    metrics: options.Metrics = None,
    judge: options.Judge = None,
    judge_prompt: options.JudgePrompt = None,
    method: options.Values,
    settings: options.Values,
    slurm: options.Values,
    torchrun: options.Values,
    as_json: options.AsJson = False,
) -> None:
    """Predict, score and report in one step."""
    from drive_leo.evaluation.metrics.registry import chosen_metrics
    from drive_leo.evaluation.result_files import PREDICTIONS_FILE
    from drive_leo.evaluation.results import format_result
    from drive_leo.workflows.evaluate import evaluate as run

    if slurm:
        chosen_metrics(metrics)
        _write_script(context, out / "evaluate.sbatch", out / PREDICTIONS_FILE, settings, slurm)
        return
    method |= {"metrics": metrics, "judge": judge, "judge_prompt": judge_prompt}
    show(
        lambda: run(scenes, model, out, settings=settings, torchrun=torchrun, **method),
        lambda result: (
            f"{format_result(result)}\n\nThe report is {out / 'report.html'}"
            if result
            else _ANOTHER_MACHINE_WRITES
        ),
        as_json,
    )
