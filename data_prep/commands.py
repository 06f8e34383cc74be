"""The commands for data. Each imports its work when it runs, so that --help is quick."""

import typer

app = typer.Typer()
