"""Commands that make a model: train, merge and sweep."""

import typer

app = typer.Typer()
