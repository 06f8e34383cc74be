"""A user's own function as a metric. Only what the user names is imported, never what a file names."""

import hashlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from drive_leo.errors import DriveLeoError, did_you_mean, first_line
from drive_leo.evaluation.answers.references import Reference, named_question
from drive_leo.evaluation.metrics.metric import FaultyFunction, Metric
from drive_leo.predictions import Prediction

Function = Callable[..., Any]
_FURTHER: dict[str, Callable[[Reference, Prediction], object]] = {
    "written": lambda _, row: row.written or row.answer,
    "state": lambda item, _: dict(item.state or {}),
    "kind": lambda item, _: item.kind,
}
"""What a function is also given, if it has a parameter of that name."""


def _raised(error: BaseException) -> str:
    return ": ".join(dict.fromkeys((type(error).__name__, first_line(error))))


def _further(function: Function, name: str) -> list[str]:
    try:
        signature = inspect.signature(function)
        further = [each for each in _FURTHER if each in list(signature.parameters)[3:]]
        signature.bind("question", [], "answer", **dict.fromkeys(further))
    except (TypeError, ValueError):
        raise DriveLeoError(
            f"The metric {name} must take three arguments; write it as {name}(question, references, answer)."
        ) from None
    return further


def function_metric(function: Function, source: Mapping[str, str] | None = None) -> Metric:
    """Its score is the plain mean of what it returns. `function.lower_is_better = True` turns it round."""
    named = getattr(function, "func", function)
    name = source["function"] if source else getattr(named, "__name__", type(named).__name__).strip("<>")
    further = _further(function, name)

    def mark(item: Reference, row: Prediction) -> float | None:
        given = {each: _FURTHER[each](item, row) for each in further}
        try:
            # What it prints would spoil --json.
            with redirect_stdout(sys.stderr):
                value = function(item.question, list(item.answers), row.answer, **given)
        except Exception as error:
            raise FaultyFunction(
                f"The metric {name} failed on {named_question(item)} ({_raised(error)}); mend the function."
            ) from error
        if value is None:
            return None
        try:
            if not isinstance(value, str | bytes) and math.isfinite(value):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise FaultyFunction(
            f"The metric {name} gave {repr(value)[:60]} for {named_question(item)}; return a finite number, "
            "or None where it does not apply."
        )

    lower = bool(getattr(function, "lower_is_better", False))
    return Metric(name, name, mark, scale=1, lower_is_better=lower, source=source or {"function": name})


def file_metric(file: str, name: str) -> Metric:
    path = Path(os.path.abspath(os.path.expanduser(file)))
    try:
        code = path.read_bytes()
    except OSError as error:
        raise DriveLeoError(f"{file} cannot be read ({error.strerror}); check the metric's path.") from None
    digest = hashlib.sha256(code).hexdigest()
    module = ModuleType(f"_drive_leo_metric_{digest[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # For the modules beside it.
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(code, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise DriveLeoError(f"{file} cannot be imported ({_raised(error)}); mend it.") from error
    finally:
        sys.path.remove(str(path.parent))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        problem = f"has no function {name!r}{did_you_mean(name, functions)}" if name else "is a whole file."
        raise DriveLeoError(f"{file} {problem} Write {file}:FUNCTION.")
    return function_metric(functions[name], {"path": str(path), "function": name, "digest": digest})
