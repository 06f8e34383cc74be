"""The commands for data. Each imports its work when it runs, so that --help is quick."""

import dataclasses
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from drive_leo.errors import DriveLeoError
from drive_leo.progress import counted

if TYPE_CHECKING:
    from .common.results import Prepared


app = typer.Typer()
prepare = typer.Typer(help="Turn a data set or recordings into scene files.", no_args_is_help=True)
app.add_typer(prepare, name="prepare")

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
File = Annotated[Path, typer.Argument(metavar="FILE")]
Scenes = Annotated[Path, typer.Argument(metavar="SCENES", help="A scene file.")]
Root = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder that the source's paths must stay within.")
]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave out bad rows and frames, and list them.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files that were edited, or that came from elsewhere.")
]
StateColumns = Annotated[
    list[str] | None,
    typer.Option("--state-column", metavar="NAME", help="A column for the car's state; repeatable."),
]
Plan = Annotated[bool, typer.Option("--plan", help="Ask where the car goes in the next 3 s, and how.")]
Command = Annotated[
    bool, typer.Option("--command", help="Put the way that the car then goes in the state, as a command.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _report(prepared: "Prepared", as_json: bool) -> None:
    if as_json:
        files = {name: vars(file) for name, file in prepared.files.items()}
        print(json.dumps({"files": files, "skipped": prepared.skipped}, indent=2, default=str))
        return
    for file in prepared.files.values():
        print(f"{file.path}: {counted(file.scenes, 'scene')}, {counted(file.questions, 'question')}")


@prepare.command()
def lingoqa(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="LingoQA's folder, its zip, or one table.")],
    out: Out,
    root: Root = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """LingoQA, or data in its layout: writes train.jsonl and val.jsonl."""
    from .lingoqa import prepare_lingoqa

    _report(prepare_lingoqa(source, out, root=root, skip_bad=skip_bad, overwrite=overwrite), as_json)


@prepare.command()
def sample(out: Out, overwrite: Overwrite = False, as_json: Json = False) -> None:
    """Synthetic clips in LingoQA's layout, with their scene files; they need no licence."""
    from .sample import prepare_sample

    _report(prepare_sample(out, overwrite=overwrite), as_json)


@prepare.command()
def video(
    source: Annotated[Path, typer.Argument(metavar="FILE_OR_FOLDER", help="Videos, or folders of images.")],
    out: Out,
    questions: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Columns: question, and any of file, time, answer.")
    ] = None,
    frames: Annotated[int, typer.Option(help="Frames in a clip.")] = 5,
    rate: Annotated[float, typer.Option(help="Frames a second in a clip.")] = 1.0,
    every: Annotated[
        float | None, typer.Option(help="Seconds between clips. [default: a clip's length]")
    ] = None,
    max_side: Annotated[int | None, typer.Option(help="Scale frames down to this many pixels.")] = None,
    limit: Annotated[int | None, typer.Option(help="Stop after this many clips.")] = None,
    skip_static: Annotated[
        bool, typer.Option("--skip-static", help="Drop clips in which nothing moves.")
    ] = False,
    decoder: Annotated[str, typer.Option(metavar="pyav|decord", help="What decodes the videos.")] = "pyav",
    drive: Annotated[
        str, typer.Option(metavar="file|folder", help="What `split` takes as one drive.")
    ] = "file",
    image_rate: Annotated[
        float | None, typer.Option(help="Images a second in a folder. [default: by their timestamps, or 1]")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="Files decoded at once. [default: cores, up to 8]")
    ] = None,
    root: Root = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
    cameras: Annotated[
        str | None,
        typer.Option(metavar="all|NAMES", help="Join cameras into one scene: all, front,rear or stream2."),
    ] = None,
    with_images: Annotated[
        bool, typer.Option("--with-images", help="Also take folders of images where there are videos.")
    ] = False,
    telemetry: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A table or GPX track of the car's speed and position."),
    ] = None,
    telemetry_start: Annotated[
        str | None, typer.Option(metavar="TIME", help="Its time at the first frame. [default: by the clocks]")
    ] = None,
    state_columns: StateColumns = None,
    plan: Plan = False,
    command: Command = False,
) -> None:
    """Recordings, cut into clips: writes scenes.jsonl."""
    from .video import Cutting, Telemetry, prepare_video

    cutting = Cutting(frames, rate, every, max_side, limit, skip_static, decoder, drive, image_rate, workers)
    cutting = dataclasses.replace(cutting, cameras=cameras, with_images=with_images)
    if not telemetry and (plan or command or state_columns or telemetry_start):
        raise DriveLeoError("--plan, --command, --state-column and --telemetry-start need --telemetry FILE.")
    log = Telemetry(telemetry, telemetry_start, state_columns or (), plan, command) if telemetry else None
    prepared = prepare_video(
        source,
        out,
        cutting,
        questions=questions,
        telemetry=log,
        root=root,
        skip_bad=skip_bad,
        overwrite=overwrite,
    )
    _report(prepared, as_json)


def _column(holds: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar="NAME", help=f"The column of {holds}.")


@prepare.command()
def table(
    source: Annotated[Path, typer.Argument(metavar="FILE", help="CSV, TSV, xlsx, JSON, JSONL or Parquet.")],
    out: Out,
    media_columns: Annotated[
        list[str] | None,
        _column(
            "pictures, folders of them or videos; one for each camera",
            *("--media-column", "--image-column", "--video-column"),
        ),
    ] = None,
    question_column: Annotated[str | None, _column("questions")] = None,
    answer_column: Annotated[str | None, _column("answers")] = None,
    reasoning_column: Annotated[str | None, _column("the reasoning that leads to the answers")] = None,
    system_column: Annotated[str | None, _column("system prompts")] = None,
    state_columns: StateColumns = None,
    time_column: Annotated[str | None, _column("the times in a video at which clips end")] = None,
    id_column: Annotated[str | None, _column("questions' ids")] = None,
    category_column: Annotated[str | None, _column("questions' kinds")] = None,
    drive_column: Annotated[str | None, _column("drives, which `split` keeps whole")] = None,
    split_column: Annotated[str | None, _column("train, val or test")] = None,
    frames: Annotated[int, typer.Option(help="Frames to take from a video.")] = 5,
    root: Root = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """A spreadsheet of pictures or clips, questions and answers: writes scenes.jsonl."""
    from .table import prepare_table

    named = {
        "media": media_columns,
        "question": question_column,
        "answer": answer_column,
        "time": time_column,
    }
    named |= {"id": id_column, "category": category_column, "drive": drive_column, "split": split_column}
    named |= {"reasoning": reasoning_column, "system": system_column, "state": state_columns}
    columns = {name: column for name, column in named.items() if column}
    _report(
        prepare_table(
            source, out, columns=columns, frames=frames, root=root, skip_bad=skip_bad, overwrite=overwrite
        ),
        as_json,
    )


@prepare.command()
def motion(
    scenes: Annotated[list[Path], typer.Argument(metavar="SCENES...", help="Scene files of a moving car.")],
    out: Out,
    frames: Annotated[int, typer.Option(help="Frames in a clip; a scene needs twice this, less one.")] = 3,
    seed: int = 0,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Forward, backward and standing clips that end on one picture: writes files of the same names."""
    from .motion import prepare_motion

    _report(
        prepare_motion(scenes, out, frames=frames, seed=seed, skip_bad=skip_bad, overwrite=overwrite), as_json
    )


@prepare.command()
def nuscenes(
    source: Annotated[Path, typer.Argument(metavar="ROOT", help="The folder with v1.0-* and samples/.")],
    out: Out,
    version: Annotated[str | None, typer.Option(help="The tables' folder, where there are several.")] = None,
    cameras: Annotated[
        str | None, typer.Option(metavar="front|all", help="[default: front, or all with --questions]")
    ] = None,
    frames: Annotated[int | None, typer.Option(help="Moments at 1 Hz. [default: 5 front, 1 all]")] = None,
    questions: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="NuScenes-QA's JSON; repeatable. [default: derived]"),
    ] = None,
    plan: Plan = False,
    command: Command = False,
    root: Root = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """nuScenes, in its official splits, with NuScenes-QA's or derived questions."""
    from .nuscenes import prepare_nuscenes

    prepared = prepare_nuscenes(
        source,
        out,
        version=version,
        cameras=cameras,
        frames=frames,
        questions=questions or (),
        plan=plan,
        command=command,
        root=root,
        skip_bad=skip_bad,
        overwrite=overwrite,
    )
    _report(prepared, as_json)


@prepare.command()
def drivelm(
    source: File,
    out: Out,
    root: Root = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """DriveLM's JSON, with answers or without, or its challenge's: writes scenes.jsonl."""
    from .drivelm import prepare_drivelm

    _report(prepare_drivelm(source, out, root=root, skip_bad=skip_bad, overwrite=overwrite), as_json)


@prepare.command()
def llava(
    source: File,
    out: Out,
    cameras: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Each moment's pictures in order, as in front,rear.")
    ] = None,
    boxes: Annotated[
        str | None, typer.Option(metavar="pixels|thousandths", help="The unit of boxes in the text.")
    ] = None,
    ignore_keys: Annotated[
        list[str] | None,
        typer.Option("--ignore-key", metavar="KEY", help="Leave out the files that it names; repeatable."),
    ] = None,
    root: Root = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """LLaVA, ShareGPT, ms-swift or OpenAI conversations, JSON or JSONL: writes scenes.jsonl."""
    from .llava import prepare_llava

    prepared = prepare_llava(
        source,
        out,
        cameras=cameras,
        boxes=boxes,
        ignore_keys=ignore_keys or (),
        root=root,
        skip_bad=skip_bad,
        overwrite=overwrite,
    )
    _report(prepared, as_json)


@app.command()
def download(
    name: Annotated[str, typer.Argument(metavar="lingoqa|nuscenes-mini")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="[default: data/NAME]")] = None,
    accept_terms: Annotated[bool, typer.Option("--accept-terms", help="Agree without being asked.")] = False,
    part: Annotated[list[str] | None, typer.Option(help="action, scenery or evaluation; repeatable.")] = None,
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="Fetch the same files from here.")] = None,
    checksums: Annotated[Path | None, typer.Option(metavar="FILE", help="A sha256sum file to match.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Download a data set, going on where it stopped, then verify and unpack it."""
    from .download import download, terms_of

    if accept_terms or sys.stdin.isatty():
        typer.echo(terms_of(name), err=True)
        accept_terms = accept_terms or typer.confirm("Do you agree to them?", abort=True, err=True)
    folder = download(
        name,
        out or Path("data", name),
        accept_terms=accept_terms,
        parts=part or (),
        mirror=mirror,
        checksums=checksums,
        overwrite=overwrite,
    )
    print(f"Next: drive-leo prepare {name.removesuffix('-mini')} {shlex.quote(str(folder))} --out DIR")


@app.command()
def inspect(
    scenes: Scenes,
    model: Annotated[
        str | None, typer.Option(help="Whose tokens and tiles to show, or none. [default: leo-small]")
    ] = None,
    against: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Another split; repeatable. [default: those beside it]"),
    ] = None,
    sheet: Annotated[Path | None, typer.Option(metavar="FILE", help="[default: NAME.contact.jpg]")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Count and check a scene file, and draw a contact sheet. Fails if training would."""
    from .inspection import inspect_scenes

    found = inspect_scenes(scenes, model=model, against=against or (), sheet=sheet, overwrite=overwrite)
    print(json.dumps(dataclasses.asdict(found), indent=2) if as_json else found.text())
    if found.problems:
        raise DriveLeoError(
            f"{scenes} has {found.problems:,} bad frames or overlong questions; mend those listed."
        )


@app.command()
def split(
    scenes: Scenes,
    out: Out,
    val: Annotated[float, typer.Option(help="The share of scenes for val.jsonl.")] = 0.1,
    test: Annotated[float, typer.Option(help="The share of scenes for test.jsonl.")] = 0.0,
    seed: int = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
    by: Annotated[
        str | None,
        typer.Option(metavar="drive|time", help="Whole drives, or each one's end. [default: drive]"),
    ] = None,
    gap: Annotated[
        float | None, typer.Option(help="Seconds left out between splits by time. [default: 2]")
    ] = None,
) -> None:
    """Divide a scene file by drive or by time, so that neighbouring clips stay on one side."""
    from .split import split_scenes

    _report(
        split_scenes(scenes, out, val=val, test=test, seed=seed, by=by, gap=gap, overwrite=overwrite), as_json
    )


@app.command()
def export(
    scenes: Scenes,
    out: Out,
    format: Annotated[str, typer.Option(metavar="internvl|llava|lingoqa", help="The format to write.")],
    with_recordings: Annotated[
        bool, typer.Option("--with-recordings", help="Also copy the videos that clips were cut from.")
    ] = False,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a scene file, with copies of its frames, for another trainer."""
    from .export import export_scenes

    print(
        export_scenes(
            scenes, out, format, with_recordings=with_recordings, skip_bad=skip_bad, overwrite=overwrite
        )
    )
