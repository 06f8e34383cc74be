"""Commands that need no model: score, compare, report and submission."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from . import options

app = typer.Typer()

References = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Scenes, a table or DriveLM's file.  [default: what predict was given, or the file's own]",
    ),
]
Predictions = Annotated[
    Path,
    typer.Argument(
        metavar="PREDICTIONS", help="Any tool's file of answers, a result, or a folder of `evaluate`."
    ),
]
ReferenceColumn = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column with the references, in a file that holds its own."),
]
AllowMissing = Annotated[bool, typer.Option("--allow-missing", help="Count a question with no row as wrong.")]
AllowDuplicates = Annotated[
    bool, typer.Option("--allow-duplicates", help="Score the first row of an id that has several.")
]
Resamples = Annotated[int, typer.Option(help="How many times the bootstrap draws the scenes.")]
Seed = Annotated[int, typer.Option(help="Seeds the bootstrap.")]

Result = dict[str, Any]


def _marking(
    references: References = None,
    metrics: options.Metrics = None,
    judge: options.Judge = None,
    judge_prompt: options.JudgePrompt = None,
    answer_column: options.AnswerColumn = None,
    reference_column: ReferenceColumn = None,
    allow_missing: AllowMissing = False,
    allow_duplicates: AllowDuplicates = False,
    device: options.Device = "auto",
) -> options.Values:
    return locals()


def show(work: Callable[[], Result], as_text: Callable[[Result], str], as_json: bool) -> None:
    """Print a result, even one that lacks a metric asked for by name, before failing for that."""
    from drive_leo.evaluation.results import without_rows
    from drive_leo.evaluation.scoring import IncompleteScores

    def emit(result: Result) -> None:
        if as_json:
            options.print_json(without_rows(result))
        else:
            print(as_text(result))

    try:
        emit(work())
    except IncompleteScores as error:
        emit(error.result)
        raise


@app.command()
@options.grouped(marking=_marking)
def score(
    predictions: Predictions,
    *,
    marking: options.Values,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Keep the result, a row a question, for `report`."),
    ] = None,
    overwrite: options.Overwrite = False,
    resamples: Resamples = 2000,
    seed: Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Score predictions, with 95% intervals and a breakdown by kind of question."""
    from drive_leo.evaluation import scoring
    from drive_leo.evaluation.results import format_result

    show(
        lambda: scoring.score(
            predictions, resamples=resamples, seed=seed, out=out, overwrite=overwrite, **marking
        ),
        format_result,
        as_json,
    )


@app.command()
@options.grouped(marking=_marking)
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The baseline: predictions, a result or a folder.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The other run, likewise.")],
    *,
    marking: options.Values,
    flips: Annotated[int, typer.Option(min=0, help="How many flipped questions to print, each way.")] = 10,
    resamples: Resamples = 2000,
    seed: Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Say whether B beats A, by a paired bootstrap, and list the questions that flipped."""
    from drive_leo.evaluation import comparison

    show(
        lambda: comparison.compare(a, b, resamples=resamples, seed=seed, **marking),
        lambda result: comparison.format_comparison(result, flips),
        as_json,
    )


@app.command()
@options.grouped(marking=_marking)
def report(
    results: Annotated[
        list[Path],
        typer.Argument(
            metavar="RESULTS...", help="Folders of `evaluate`, files of `score --out`, or predictions."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page, or a folder for it.")] = Path(
        "report.html"
    ),
    names: Annotated[
        list[str] | None, typer.Option("--name", help="What to call a result; give it once for each.")
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="The table's columns, in order: metrics, frames, control, cut_short.  [default: all]",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The result that the others are paired with.  [default: the first]"
        ),
    ] = None,
    failures: Annotated[int, typer.Option(min=0, help="How many failed scenes to show, with frames.")] = 40,
    overwrite: options.Overwrite = False,
    *,
    marking: options.Values,
) -> None:
    """Write one page of scores, plots and failures, with Markdown, LaTeX and CSV tables beside it."""
    from drive_leo.evaluation.report import report as run

    written = run(
        results,
        out,
        names=names,
        columns=columns,
        baseline=baseline,
        failures=failures,
        overwrite=overwrite,
        **marking,
    )
    print("\n".join(f"Wrote {path}" for path in written))


@app.command()
def submission(
    predictions: Predictions,
    out: Annotated[Path, typer.Option(metavar="FILE.json", help="The file to upload.")] = Path(
        "submission.json"
    ),
    references: References = None,
    method: Annotated[str, typer.Option(help="The method's name.")] = "",
    team: Annotated[str, typer.Option(help="The team's name, as it was registered.")] = "",
    authors: Annotated[
        list[str] | None, typer.Option("--authors", "--author", metavar="NAME", help="Give it once for each.")
    ] = None,
    email: Annotated[str, typer.Option(help="The team's address.")] = "",
    institution: Annotated[str, typer.Option(help="The institution or company.")] = "",
    country: Annotated[str, typer.Option(help="The country or region.")] = "",
    answer_column: options.AnswerColumn = None,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Give a question with no row an empty answer.")
    ] = False,
    allow_duplicates: AllowDuplicates = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write predictions as the DriveLM challenge's submission file."""
    given: options.Values = locals() | {"authors": authors or ()}
    from drive_leo.evaluation.submission import write_submission
    from drive_leo.progress import counted

    print(f"Wrote {out}, with {counted(write_submission(**given), 'answer')}.")
