"""What a turn takes from its scene, and with that its boxes, from pixels to a family's way and back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from drive_leo.boxes import CORNERS, NUMBER, Box, box_text, find_boxes
from drive_leo.errors import DriveLeoError
from drive_leo.prompts.chat import Markup
from drive_leo.prompts.tiling import Size

_PICTURE = r"(?:\[picture (?P<picture>\d{1,4})\])?"
"""No base has a way to say which picture a box is in, so this is ours. Without it, a box is in the last."""
_WRITTEN = re.compile(
    rf"{_PICTURE}(?:<\|box_start\|>(?P<points>(?:\s*\({NUMBER},{NUMBER}\)\s*+,?){{2}})<\|box_end\|>"
    rf"|<box>\s*\[(?P<lists>(?:\s*\[{CORNERS}\]\s*+,?)+)\]\s*</box>)"
    rf'|(?P<key>"bbox_2d"\s*:\s*)\[(?P<value>{CORNERS})\]'
)
_OPENINGS = ("[picture ", "<|box_start|>", "<box>", '"bbox_2d')
_INSIDE = re.compile(r'[\d\s".,:()\[\]-]*(<[|/\w]*)?')


class ShownFrame(NamedTuple):
    """`number` is its index among its scene's frames, and `resized` the size at which the model sees it."""

    number: int
    size: Size
    resized: Size


@dataclass(frozen=True)
class Anchor:
    """`lead` is white space that the root leaves to a first question, and `count` the scene's frames.

    A control has `hidden` some that the model would be shown, and boxes in those stay as they are.
    """

    lead: str = ""
    shown: tuple[ShownFrame, ...] = ()
    count: int = 0
    hidden: bool = False


@dataclass(frozen=True)
class BoxStyle:
    """`form` takes left, top, right and bottom: in thousandths, or with `resized` in the picture's pixels."""

    form: str = "<box>[[{}, {}, {}, {}]]</box>"
    resized: bool = False

    def _scales(self, frame: ShownFrame) -> list[float]:
        units = frame.resized if self.resized else (1000, 1000)
        return [units[0] / frame.size[0], units[1] / frame.size[1]] * 2

    def _written(self, anchor: Anchor, box: Box, text: str) -> str:
        number = anchor.count - 1 if box.frame is None else box.frame
        for place, frame in enumerate(anchor.shown, 1):
            if frame.number == number:
                corners = (
                    round(v * scale) for v, scale in zip(box.corners, self._scales(frame), strict=True)
                )
                return Markup(f"[picture {place}]" * (place < len(anchor.shown)) + self.form.format(*corners))
        if anchor.hidden or not anchor.shown:
            return text
        raise DriveLeoError(
            f"{text} is in frame {number}, and the model is shown only frames "
            f"{', '.join(str(frame.number) for frame in anchor.shown)}; set frames so that it is shown."
        )

    def write(self, anchor: Anchor, text: str) -> list[str]:
        """The text in parts, of which each box is one."""
        parts, done = [], 0
        for box in find_boxes(text):
            parts += [text[done : box.span[0]], self._written(anchor, box, text[slice(*box.span)])]
            done = box.span[1]
        return [*parts, text[done:]]

    def _in_pixels(self, anchor: Anchor, frame: ShownFrame, values: Sequence[str]) -> str:
        corners = [round(float(v) / scale) for v, scale in zip(values, self._scales(frame), strict=True)]
        return box_text(corners, None if frame.number == anchor.count - 1 else frame.number)

    def read(self, anchor: Anchor, text: str, *, partial: bool = False) -> str:
        """With `partial`, it stops before a box that may be unfinished, so that what it gives only grows."""

        def converted(found: re.Match[str]) -> str:
            place = int(found["picture"] or len(anchor.shown))
            if not 0 < place <= len(anchor.shown):
                return found[0]
            values = re.findall(NUMBER, found["points"] or found["lists"] or found["value"])
            frame = anchor.shown[place - 1]
            boxes = (self._in_pixels(anchor, frame, values[at : at + 4]) for at in range(0, len(values), 4))
            return f'{found["key"]}"{next(boxes)}"' if found["key"] else ", ".join(boxes)

        return _WRITTEN.sub(converted, _finished(text) if partial else text)


def _finished(text: str) -> str:
    begun = (n for each in _OPENINGS for n in range(1, len(each)) if text.endswith(each[:n]))
    end = len(text) - max(begun, default=0)
    # Backwards, since a box's marks follow its picture's number.
    for opening in reversed(_OPENINGS):
        start = text.rfind(opening, 0, end)
        if (
            start >= 0
            and _INSIDE.fullmatch(text, start + len(opening), end)
            and not _WRITTEN.match(text, start)
        ):
            end = start
    return text[:end]
