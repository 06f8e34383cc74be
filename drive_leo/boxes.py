"""Boxes in text, as scene files and answers hold them: `<box>[x1, y1, x2, y2]</box>`, in a frame's pixels."""

import re
from collections.abc import Sequence
from typing import NamedTuple

NUMBER = r"\s*(-?\d{1,9}(?:\.\d{1,20})?)\s*"
CORNERS = ",".join([NUMBER] * 4)
_BOX = re.compile(rf"<box(?: frame=(\d{{1,6}}))?>\s*\[{CORNERS}\]\s*</box>")


class Box(NamedTuple):
    """`frame` is an index into the scene's frames, or None for the last. `span` is its place in the text."""

    corners: tuple[float, float, float, float]
    frame: int | None
    span: tuple[int, int]


def box_text(box: Sequence[float], frame: int | None = None) -> str:
    """Left, top, right and bottom, to a hundredth of a pixel."""
    corners = ", ".join(f"{value:.2f}".rstrip("0").rstrip(".") for value in box)
    return f"<box{'' if frame is None else f' frame={frame}'}>[{corners}]</box>"


def find_boxes(text: str) -> list[Box]:
    boxes = []
    for found in _BOX.finditer(text):
        left, top, right, bottom = map(float, found.groups()[1:])
        boxes.append(Box((left, top, right, bottom), int(found[1]) if found[1] else None, found.span()))
    return boxes
