"""The error that users see, and the wording shared by those who raise it."""

import difflib
from collections.abc import Iterable


class DriveLeoError(Exception):
    """Bad input or a missing requirement. The message is one line: what, where, and how to mend it."""


class WriteError(DriveLeoError, OSError):
    """There is no room for an output. That is no fault of one input, so nothing skips it and goes on."""


def one_line(text: str, most: int | None = None) -> str:
    """Others' text without the line breaks and escape codes that a terminal would act on."""
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    return line if most is None or len(line) <= most else line[: most - 3] + "..."


def first_line(error: BaseException) -> str:
    """A library's reason for failing, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].strip() if lines else type(error).__name__


def alike(word: str, known: Iterable[str]) -> str | None:
    """The known name that a mistyped one may stand for, if there is one."""
    by_lower = {name.lower(): name for name in known}
    like = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return by_lower[like[0]] if like else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message: a question that offers a known name, or a full stop if none is like the word."""
    like = alike(word, known)
    return f"; did you mean {like!r}?" if like else "."
