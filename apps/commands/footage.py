"""The command that searches footage."""

import inspect
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from drive_leo.data_prep import commands as data_commands

from . import options

if TYPE_CHECKING:
    from drive_leo.workflows.search.events import Finding

app = typer.Typer()

Questions = Annotated[
    list[str] | None, typer.Option("--question", "-q", metavar="TEXT", help="Give it once for each question.")
]
QuestionFile = Annotated[
    Path | None,
    typer.Option(
        "--questions", metavar="FILE", help="A table with a question column, or a .txt with one on each line."
    ),
]
_EVENTS_PRINTED = 5


def _borrowed(function: Any, without: str) -> Any:
    """A group of another function's options, which so has the same names, defaults and help."""
    parameters = inspect.signature(function).parameters.values()

    def group(**given: Any) -> options.Values:
        return given

    vars(group)["__signature__"] = inspect.Signature([p for p in parameters if p.name not in without.split()])
    return group


_footage = _borrowed(
    data_commands.video,
    "source out questions frames every root skip_bad as_json "
    "overwrite telemetry telemetry_start state_columns plan command",
)
_prompting = _borrowed(options.settings_from, "frames max_new_tokens temperature top_p")


@app.command()
@options.grouped(prompting=_prompting, footage=_footage)
def search(
    source: Annotated[Path, typer.Argument(metavar="FILE_OR_FOLDER", help="Videos, or folders of images.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the events, and what later runs reuse.")],
    texts: Questions = None,
    question_file: QuestionFile = None,
    *,
    model: options.Model = options.DEFAULT_MODEL,
    threshold: Annotated[
        float | None, typer.Option(help="The least score of a hit.  [default: from the footage's scores]")
    ] = None,
    gap: Annotated[float, typer.Option(help="Join hits across this many seconds of misses.")] = 0.0,
    cut: Annotated[bool, typer.Option("--cut", help="Also save each event as a video.")] = False,
    every: Annotated[float, typer.Option(help="Seconds between the moments that are scored.")] = 1.0,
    frames: Annotated[
        str | None,
        typer.Option(metavar="N|I,J", help="How many frames end on each moment.  [default: the model's]"),
    ] = None,
    clip_frames: Annotated[
        int | None, typer.Option(help="Cut clips of this many frames, for the model to choose its own from.")
    ] = None,
    keep_features: Annotated[
        bool, typer.Option(help="Keep the encoders' outputs in DIR/features: several MB a moment.")
    ] = False,
    footage: options.Values,
    skip_bad: data_commands.SkipBad = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    prompting: options.Values,
    as_json: options.AsJson = False,
) -> None:
    """Find events in footage by yes-or-no questions. Run it again to go on, or to ask more."""
    from drive_leo.data_prep.video import Cutting
    from drive_leo.workflows.search import folder as search_folder
    from drive_leo.workflows.search import search as run

    findings = run(
        source,
        texts or (),
        model,
        out,
        question_file=question_file,
        threshold=threshold,
        gap=gap,
        cut=cut,
        every=every,
        clip_frames=clip_frames,
        cutting=Cutting(**footage),
        keep_features=keep_features,
        skip_bad=skip_bad,
        device=device,
        dtype=dtype,
        settings=options.settings_from(frames, **prompting),
    )
    if as_json:
        listed = [one.summary() | {"events": [event.row() for event in one.events]} for one in findings]
        options.print_json({"out": str(out), "questions": listed})
        return
    print("\n\n".join(map(_described, findings)))
    print(f"\nWrote {out / search_folder.EVENTS} and {out / search_folder.PAGE}")
    print(f"Next: open the page, or run drive-leo dashboard {shlex.quote(str(out))}")


def _described(finding: "Finding") -> str:
    from drive_leo.workflows.search.events import probability

    lines = [
        f"  {probability(event.score)}  {event.recording}  {event.stretch}"
        for event in finding.events[:_EVENTS_PRINTED]
    ]
    if more := len(finding.events[_EVENTS_PRINTED:]):
        lines.append(f"  and {more:,} more")
    return "\n".join([finding.question, finding.verdict(), *lines])
