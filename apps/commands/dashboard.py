"""Commands that open the browser: dashboard and demo."""

import typer

app = typer.Typer()
