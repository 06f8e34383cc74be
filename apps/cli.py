"""The `drive-leo` command: mounts every command, and turns errors into one line."""

import os
import sys

import typer

from drive_leo.data_prep.commands import app as data_commands
from drive_leo.errors import DriveLeoError

from .commands import answering, dashboard, exporting, footage, labelling, scoring, serving, training

app = typer.Typer(
    help="Teach a model to answer questions about driving video.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(data_commands)
for commands in (footage, labelling, training, exporting, answering, serving, scoring, dashboard):
    app.add_typer(commands.app)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="drive-leo")
    except DriveLeoError as error:
        sys.exit(f"error: {error}")
    except SystemExit as stop:
        if stop.code == 130:
            # On Ctrl-C the files are closed by now, and Python would wait for the scene being encoded.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(130)
        raise
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {where}{error.strerror or error}; check the path, its permissions and free space.")


if __name__ == "__main__":
    main()
