"""Checking a documented call's arguments against its annotations, before they fail deep inside."""

import inspect
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, cast, get_args, get_origin

from drive_leo.errors import DriveLeoError, did_you_mean

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Called = TypeVar("Called", bound=Callable[..., Any])

# NumPy's numbers, and a list for a tuple, have always served.
_ALSO: dict[object, Any] = {int: numbers.Integral, float: numbers.Real, tuple: (tuple, list)}
_WORDS: dict[object, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    NoneType: "None",
    os.PathLike: "a path",
    Callable: "a function",
    Mapping: "a dict",
    dict: "a dict",
}


def typed_call(function: Called) -> Called:
    """Raise DriveLeoError for an argument of a wrong type or name. Annotations in quotes are not checked."""
    if isinstance(function, type):
        function.__init__ = _checking(function.__init__, function.__name__)  # type: ignore[misc]
        return function
    return cast(Called, _checking(function, function.__name__))


def _checking(function: Callable[Arguments, Result], title: str) -> Callable[Arguments, Result]:
    signature, call = inspect.signature(function), f"{title}()"

    @wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            unknown = [name for name in kwargs if name not in signature.parameters]
            end = did_you_mean(unknown[0], signature.parameters) if unknown else "."
            raise DriveLeoError(f"{call}: {error}{end}") from None
        for name, value in given.items():
            parameter = signature.parameters[name]
            many = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not (many or parameter.annotation is parameter.empty or _fits(value, parameter.annotation)):
                raise DriveLeoError(
                    f"{call}: {name} is {reprlib.repr(value)}; give {_in_words(parameter.annotation)}."
                )
        return function(*args, **kwargs)

    return checked


def _fits(value: object, hint: Any) -> bool:
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return any(_fits(value, each) for each in inner)
    if kind is Literal:
        return isinstance(value, tuple(map(type, inner)))  # The call itself names the choices.
    if kind is bool:
        return isinstance(value, numbers.Integral) or type(value).__name__.startswith("bool")
    if kind is Any or not isinstance(kind, type) or getattr(kind, "_is_protocol", False):
        return True
    if not isinstance(value, _ALSO.get(kind, kind)):
        return False
    if not inner or not isinstance(value, Collection) or (kind is tuple and inner[-1] is not ...):
        return True
    if isinstance(value, Mapping) and len(inner) == 2:
        return all(_fits(key, inner[0]) and _fits(each, inner[1]) for key, each in value.items())
    return not isinstance(value, str | bytes) and all(_fits(each, inner[0]) for each in value)


def _in_words(hint: Any) -> str:
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return ", or ".join(dict.fromkeys(map(_in_words, inner)))
    if kind is Literal:
        return " or ".join(map(repr, inner))
    if kind in _WORDS:
        return _WORDS[kind]
    if inner and hasattr(kind, "__iter__") and kind.__module__ in ("builtins", "collections.abc"):
        return f"a list in which each is {_in_words(inner[0])}"
    name = getattr(kind, "__name__", str(kind))
    return f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"
