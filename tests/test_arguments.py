"""A documented call refuses a wrong type in one line, and takes all that its annotations allow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Scene
from drive_leo.storage.files import StrPath


@typed_call
def call(
    path: StrPath = "a",
    texts: Sequence[str] = (),
    count: int = 1,
    at: float | None = None,
    flag: bool = False,
    settings: Mapping[str, Any] | None = None,
    scenes: Iterable[Scene] = (),
):
    return list(scenes)


def test_right_types_pass_and_a_generator_is_left_whole():
    scene = Scene("a", ())
    assert call(Path("a"), ["b"], np.int64(2), 3, np.True_, {"c": 1}, (each for each in [scene])) == [scene]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"path": None}, "path is None; give text, or a path"),
        ({"texts": "one"}, "give a list in which each is text"),
        ({"texts": [1]}, r"texts is \[1\]"),
        ({"count": "2"}, "a whole number"),
        ({"at": "3"}, "a number, or None"),
        ({"flag": "no"}, "True or False"),
        ({"settings": ["a=1"]}, "a dict"),
        ({"scenes": [{"id": "a"}]}, "each is a Scene"),
        ({"setings": {}}, "did you mean 'settings'"),
    ],
)
def test_a_wrong_type_or_name_is_one_line(given, said):
    with pytest.raises(DriveLeoError, match=said):
        call(**given)


def test_a_class_is_checked_as_it_is_made():
    @typed_call
    @dataclass(frozen=True)
    class Cutting:
        every: float = 1.0

    assert Cutting(2).every == 2
    with pytest.raises(DriveLeoError, match=r"Cutting\(\): every is 'often'"):
        Cutting("often")
