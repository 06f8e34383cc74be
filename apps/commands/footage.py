"""The command that searches footage."""

import inspect
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from drive_leo.data_prep import commands as data_commands

from . import launching, options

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
@options.grouped(
    prompting=_prompting, footage=_footage, slurm=launching.slurm_flags, torchrun=launching.torchrun_flags
)
def search(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(metavar="FILE_OR_FOLDER", help="Videos, or folders of images.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the index and the events.")],
    texts: Annotated[
        list[str] | None,
        typer.Option(
            "--question", "-q", metavar="TEXT", help="A phrase or a question; give it once for each."
        ),
    ] = None,
    question_file: QuestionFile = None,
    *,
    like: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Find what looks like this picture.")
    ] = None,
    marks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Learn from the yeses and noes that the dashboard saved."),
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="The least score of a hit.  [default: 0.5]")] = None,
    gap: Annotated[
        float | None,
        typer.Option(help="Join hits across this many seconds of misses.  [default: one moment]"),
    ] = None,
    cut: Annotated[bool, typer.Option("--cut", help="Also save each event as a video.")] = False,
    every: Annotated[float, typer.Option(help="Seconds between the moments that are scored.")] = 1.0,
    index_model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A SigLIP or CLIP.  [default: the folder's own, or SigLIP 2 base]"),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="An answering model, to check the best moments."),
    ] = None,
    check: Annotated[
        int, typer.Option(metavar="N", help="How many moments it checks for each question.")
    ] = 60,
    every_moment: Annotated[
        bool,
        typer.Option(
            "--every-moment",
            help="Have the model answer for every moment, with no index: slow, but it sees motion.",
        ),
    ] = False,
    frames: Annotated[
        str | None,
        typer.Option(metavar="N|I,J", help="How many frames the model is shown.  [default: its own]"),
    ] = None,
    clip_frames: Annotated[
        int | None, typer.Option(help="Cut clips of this many frames, for the model to choose its own from.")
    ] = None,
    keep_features: Annotated[
        bool, typer.Option(help="Keep the model's encoders' outputs in DIR/features: several MB a moment.")
    ] = False,
    footage: options.Values,
    skip_bad: data_commands.SkipBad = False,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    prompting: options.Values,
    nproc: Annotated[int, typer.Option(min=1, help="Processes on each machine, with a GPU each.")] = 1,
    nnodes: launching.Nnodes = 1,
    slurm: options.Values,
    torchrun: options.Values,
    as_json: options.AsJson = False,
) -> None:
    """Find events in footage by a phrase, a question or a picture. Run it again to go on, or to ask more."""
    from drive_leo.data_prep.common.paths import existing
    from drive_leo.data_prep.video import Cutting
    from drive_leo.workflows.search import folder as search_folder
    from drive_leo.workflows.search import search as run

    settings, cutting = options.settings_from(frames, **prompting), Cutting(**footage)
    if slurm:
        existing(source)
        context.params["model"] = model or (options.DEFAULT_MODEL if every_moment else None)
        launching.write_sbatch(context, out / "search.sbatch", out / search_folder.RECORD, settings, slurm)
        return
    findings = run(
        source,
        texts or (),
        model,
        out,
        question_file=question_file,
        like=like or (),
        marks=marks,
        index_model=index_model,
        check=check,
        every_moment=every_moment,
        threshold=threshold,
        gap=gap,
        cut=cut,
        every=every,
        clip_frames=clip_frames,
        cutting=cutting,
        keep_features=keep_features,
        skip_bad=skip_bad,
        overwrite=overwrite,
        device=device,
        dtype=dtype,
        settings=settings,
        nproc=nproc,
        nnodes=nnodes,
        torchrun=torchrun,
    )
    if as_json:
        listed = [one.summary() | {"events": [event.row() for event in one.events]} for one in findings]
        options.print_json({"out": str(out), "questions": listed})
    elif findings:
        print("\n\n".join(map(_described, findings)))
        print(f"\nWrote {out / search_folder.EVENTS} and {out / search_folder.PAGE}")
        print(f"Next: open the page, or run drive-leo dashboard {shlex.quote(str(out))}")
    elif nnodes > 1:
        print(f"Done; the first machine writes {out}.")
    else:
        print(f"Indexed. Next: add -q PHRASE, or run drive-leo dashboard {shlex.quote(str(out))}")


def _described(finding: "Finding") -> str:
    from drive_leo.workflows.search.events import probability

    lines = [
        f"  {probability(event.score):6}  {event.recording}  {event.stretch}"
        + (f"  {Path(event.file).name}" if event.file else "")
        for event in finding.events[:_EVENTS_PRINTED]
    ]
    if more := len(finding.events[_EVENTS_PRINTED:]):
        lines.append(f"  and {more:,} more")
    return "\n".join([finding.question, finding.verdict(), *lines])
