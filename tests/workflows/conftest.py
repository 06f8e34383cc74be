import pytest
from typer.testing import CliRunner

from drive_leo.apps.cli import app


@pytest.fixture(scope="session")
def engine(tiny_model):
    from drive_leo.inference.loading import load_engine

    return load_engine(tiny_model)


@pytest.fixture(scope="session")
def run():
    """A command, in this process. Its errors are raised."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def interrupt(monkeypatch):
    """Stop a run, as Ctrl-C would, when a method has been called so many times. Gives the calls' list."""

    def arrange(owner, name, after=None):
        calls, real = [], getattr(owner, name)

        def counting(*arguments, **named):
            if len(calls) == after:
                raise KeyboardInterrupt
            calls.append(arguments)
            return real(*arguments, **named)

        monkeypatch.setattr(owner, name, counting)
        return calls

    return arrange
