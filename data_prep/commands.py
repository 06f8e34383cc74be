"""The commands for data. Each imports its work when it runs, so that --help is quick."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from .results import Prepared

app = typer.Typer()
prepare = typer.Typer(help="Turn a data set or recordings into scene files.", no_args_is_help=True)
app.add_typer(prepare, name="prepare")

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
Root = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder that the source's paths must stay within.")
]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave out bad rows and frames, and list them.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _report(prepared: "Prepared", as_json: bool) -> None:
    if as_json:
        files = {name: vars(file) for name, file in prepared.files.items()}
        print(json.dumps({"files": files, "skipped": prepared.skipped}, indent=2, default=str))
        return
    for file in prepared.files.values():
        print(f"{file.path}: {file.scenes:,} scenes, {file.questions:,} questions")


@prepare.command()
def lingoqa(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="LingoQA's folder, its zip, or one table.")],
    out: Out,
    root: Root = None,
    skip_bad: SkipBad = False,
    as_json: Json = False,
) -> None:
    """LingoQA, or data in its layout: writes train.jsonl and val.jsonl."""
    from .lingoqa import prepare_lingoqa

    _report(prepare_lingoqa(source, out, root=root, skip_bad=skip_bad), as_json)


@prepare.command()
def sample(out: Out, as_json: Json = False) -> None:
    """Synthetic clips in LingoQA's layout, with their scene files; they need no licence."""
    from .sample import prepare_sample

    _report(prepare_sample(out), as_json)
