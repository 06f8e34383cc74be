"""Commands that open the browser: dashboard and demo."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drive_leo.errors import DriveLeoError

from . import options

if TYPE_CHECKING:
    from ..dashboard.server import Dashboard

app = typer.Typer()

Host = Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in.")]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="[default: the first free one from 7860]")]
Logins = Annotated[
    list[str] | None,
    typer.Option(
        "--login",
        metavar="USER:PASSWORD",
        help="Ask visitors to log in; give it once for each reviewer.  [env var: DRIVE_LEO_LOGIN]",
    ),
]


def _from_environment() -> list[str]:
    """White space divides several logins, but may also lie within a single one's password."""
    text = os.environ.get("DRIVE_LEO_LOGIN", "")
    return text.split() if all(":" in part for part in text.split()) else [text]


def _access(
    port: Port = None, host: Host = "127.0.0.1", logins: Logins = None, no_auth: options.NoAuth = False
) -> options.Values:
    if logins and no_auth:
        raise DriveLeoError("--login asks visitors to log in, and --no-auth lets anyone in; give one.")
    passwords: dict[str, str] = {}
    for login in logins or _from_environment():
        user, _, password = login.partition(":")
        if not (user := user.strip()) or not password:
            raise DriveLeoError("--login needs a name and a password; give it as USER:PASSWORD.")
        if passwords.setdefault(user, password) != password:
            raise DriveLeoError(
                f"--login gives {user} two passwords; give each reviewer a name of their own."
            )
    return {"port": port, "host": host, "logins": passwords, "no_auth": no_auth}


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Importing Gradio makes no garbage, and looking for some would take a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _serve(served: "Dashboard") -> None:
    interval = sys.getswitchinterval()
    # A reply waits for its turn many times, each for as long as this, while files are read behind it.
    sys.setswitchinterval(0.0005)
    served.wait()
    sys.setswitchinterval(interval)
    if served.workspace.busy:
        # Loading and encoding cannot be interrupted, and torch aborts if Python shuts down under them.
        atexit.register(os._exit, 0)


@app.command()
@options.grouped(access=_access, settings=options.settings_from)
def dashboard(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SCENES]", help="A scene file, or the folder of a search.  [default: the sample]"
        ),
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    predictions: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE ...", help="Answers to review. With two files, see where they disagree."),
    ] = None,
    save_to: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where saved answers go.  [default: NAME.reviewed.jsonl by SCENES]"
        ),
    ] = None,
    *,
    access: options.Values,
    judge: options.Judge = None,
    cache_mb: Annotated[int, typer.Option(min=0, help="Memory for scenes that are already encoded.")] = 2048,
    device: options.Device = "auto",
    settings: options.Values,
    dtype: options.Dtype = "auto",
    judge_prompt: options.JudgePrompt = None,
    answer_column: options.AnswerColumn = None,
) -> None:
    """Search footage, replay scenes, ask about them and review answers, in the browser."""
    files, scenes = list(predictions or ()), list(paths or ())
    if files:
        # In `--predictions A B`, B arrives as an argument. Only the first .jsonl can be the scenes.
        first = [path for path in scenes if path.suffix.lower() == ".jsonl"][:1]
        files, scenes = files + [path for path in scenes if path not in first], first
    if len(scenes) > 1:
        raise DriveLeoError(f"{scenes[1]} is a second scene file; give one, or put --predictions before it.")

    with _without_collecting():
        from ..dashboard.server import Dashboard
        from ..dashboard.workspace import Workspace

    # Python runs one thread at a time, so reading and loading would hold up the making of the page.
    page_made = threading.Event()
    workspace = Workspace(
        scenes[0] if scenes else None,
        model,
        files,
        device=device,
        settings=settings,
        judge=judge,
        save_to=save_to,
        cache_megabytes=cache_mb,
        dtype=dtype,
        judge_prompt=judge_prompt,
        answer_column=answer_column,
        after=page_made,
    )
    served = Dashboard(workspace, **access)
    page_made.set()
    _serve(served)


@app.command()
@options.grouped(access=_access)
def demo(
    serve: Annotated[bool, typer.Option(help="End in the dashboard.")] = True,
    model: options.Model = options.DEFAULT_MODEL,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the sample and answers go.  [default: the cache]"),
    ] = None,
    *,
    access: options.Values,
    judge: options.Judge = None,
    device: options.Device = "auto",
    max_new_tokens: options.MaxNewTokens = None,
    train: Annotated[
        bool, typer.Option("--train", help="Fine-tune on the sample first, and show before and after.")
    ] = False,
    dtype: options.Dtype = "auto",
    judge_prompt: options.JudgePrompt = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Prepare the sample scenes, answer their questions, score the answers and open the dashboard."""
    from drive_leo.workflows import demo as workflow

    settings = options.settings_from(max_new_tokens=max_new_tokens)
    run = workflow.demo(
        model,
        out,
        device=device,
        settings=settings,
        judge=judge,
        train=train,
        dtype=dtype,
        judge_prompt=judge_prompt,
        overwrite=overwrite,
    )
    print(workflow.format_demo(run), flush=True)
    if serve:
        from ..dashboard.server import Dashboard
        from ..dashboard.workspace import SAMPLE_LABELS, Workspace

        workspace = Workspace(
            run.scenes,
            run.predictor,
            [run.before.predictions, run.predictions] if run.before else [run.predictions],
            device=device,
            # Scoring has already said why there is no judge.
            judge=judge if run.result["judge"] else "none",
            save_to=None if out else SAMPLE_LABELS,
            judge_prompt=judge_prompt if run.result["judge"] else None,
        )
        _serve(Dashboard(workspace, **access, reviewing=train))
