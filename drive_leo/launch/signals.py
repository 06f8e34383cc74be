"""Stopping on a signal, at a moment when nothing is lost."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from drive_leo.errors import DriveLeoError


class Stopped(DriveLeoError):
    """A signal ended the work, and the same command goes on with it."""

    def __init__(self, message: str = "Stopped by a signal; run the same command to go on.") -> None:
        super().__init__(message)


@contextmanager
def handling_signals(handler: Callable[[int, Any], Any] | None = None) -> Iterator[None]:
    """Give SIGTERM and Ctrl-C to `handler`. Whatever the block installs, the old handlers come back."""
    names = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in names if on_main_thread and hasattr(signal, name)]
    before = {number: signal.getsignal(number) for number in numbers}
    for number in numbers[:2] if handler else ():
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def interrupting() -> Iterator[None]:
    """SIGTERM or Ctrl-C unwinds the block, past any `except Exception`, and raises `Stopped`."""
    try:
        with handling_signals(signal.default_int_handler):
            yield
    except KeyboardInterrupt:
        raise Stopped from None
