"""Slow work that goes on behind the page, and how its faults are told."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.progress import notify

Thing = TypeVar("Thing")


def explain(error: Exception) -> str:
    """One line for the page. What was not foreseen also leaves its traceback in the terminal."""
    if isinstance(error, DriveLeoError):
        return str(error)
    logging.getLogger(__name__).error("Unexpected error", exc_info=error)
    return f"{type(error).__name__}: {first_line(error)}"


class Loading(Generic[Thing]):
    """Something slow that is made on a thread of its own, and that may fail without ending the server.

    It begins once each of the events `after` is set.
    """

    def __init__(self, load: Callable[[], Thing], *after: threading.Event) -> None:
        self.value: Thing | None = None
        self.error = ""
        self.settled = threading.Event()
        threading.Thread(target=self._run, args=(load, after), daemon=True).start()

    @property
    def under_way(self) -> bool:
        return not self.settled.is_set()

    def _run(self, load: Callable[[], Thing], after: tuple[threading.Event, ...]) -> None:
        for earlier in after:
            earlier.wait()
        try:
            self.value = load()
        except Exception as error:
            self.error = explain(error)
            notify(self.error)
        finally:
            self.settled.set()
