"""Commands that need no model: score, compare and report."""

import typer

app = typer.Typer()
