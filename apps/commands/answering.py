"""Commands that run a model: ask, predict and evaluate."""

import typer

app = typer.Typer()
