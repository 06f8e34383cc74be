"""A sample's boxes, from its trainer's placeholders or its model's own marks, in the frame's pixels."""

import math
import re
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from drive_leo.boxes import NUMBER, box_text, find_boxes
from drive_leo.errors import DriveLeoError
from drive_leo.media.images import image_size
from drive_leo.prompts.turns import Anchor, BoxStyle, ShownFrame
from drive_leo.scenes import Frame
from drive_leo.tables import with_numbers

from ..common.states import literal

BOX_UNITS = ("pixels", "thousandths")
_UNITS = {"real": None, "norm1": 1, "norm_1": 1, "norm1000": 1000, "norm_1000": 1000}
OBJECT_TAG = re.compile(r"<ref-object>|<bbox>(?![^<>]*</bbox>)")
_POINTS = re.compile(rf"<box>((?:\s*\({NUMBER},{NUMBER}\)\s*,?){{2}})</box>")
_REFERENCE = re.compile(r"(?:<ref>|<\|object_ref_start\|>)\s*([^<>]*?)\s*(?:</ref>|<\|object_ref_end\|>)(<?)")
_MARKED = re.compile(r"<\|box_start\|>([^<>]*)|<box>\s*\[\s*(\[[^<>]*)")
_IN_JSON = re.compile(r'"bbox_2d"\s*:\s*\[')

_Placed = tuple[list[float], Any, Any]


def _objects(given: Any) -> tuple[list[str], list[list[_Placed]]]:
    """ms-swift's names, and the boxes for each <bbox>, with their unit and their picture."""
    if isinstance(given, list):  # Its earlier layout.
        several = [one["bbox"] if isinstance(one["bbox"][0], list) else [one["bbox"]] for one in given]
        return [one.get("caption", "") for one in given], [
            [(box, one.get("bbox_type"), one.get("image")) for box in boxes]
            for one, boxes in zip(given, several, strict=True)
        ]
    boxes, pictures = given.get("bbox") or [], given.get("image_id") or []
    placed = zip(boxes, [*pictures, *[0] * len(boxes)], strict=False)
    return list(given.get("ref") or []), [[(box, given.get("bbox_type"), at)] for box, at in placed]


class Grounding:
    """`frames` are in the sample's order, and the scene's in time order. Give it the texts in their order."""

    def __init__(self, objects: object, frames: Sequence[Frame], unit: str | None) -> None:
        self._frames, self._unit = frames, unit
        try:
            names, boxes = _objects(literal(with_numbers(objects)) or {})
        except (AttributeError, KeyError, IndexError, TypeError):
            raise DriveLeoError(
                "its objects are not in ms-swift's layout; give ref and bbox as lists."
            ) from None
        self._names, self._boxes = deque(names), deque(boxes)

    @cached_property
    def _anchor(self) -> Anchor:
        if not self._frames:
            raise DriveLeoError("it has a box, but no picture; name one under image.")
        order = sorted(range(len(self._frames)), key=lambda place: self._frames[place].time)
        sizes = (image_size(frame.path) for frame in self._frames)
        shown = (ShownFrame(order.index(place), size, size) for place, size in enumerate(sizes))
        return Anchor(shown=tuple(shown), count=len(order))

    def _box(self, corners: Any, unit: Any, picture: Any) -> str:
        shown = self._anchor.shown
        numbers = isinstance(corners, list) and all(
            type(v) in (int, float) and math.isfinite(v) for v in corners
        )
        if not numbers or len(corners) not in (2, 4):
            raise DriveLeoError(f"the box {corners} is not left, top, right and bottom; mend its objects.")
        if (unit or "real") not in list(_UNITS) or (picture or 0) not in range(len(shown)):
            raise DriveLeoError(
                f"a box has the bbox_type {unit!r} and the picture {picture}; mend its objects."
            )
        frame, whole = shown[int(picture or 0)], _UNITS[unit or "real"]
        xs, ys = (
            sorted(v * (side / whole if whole else 1) for v in corners[at::2])
            for at, side in enumerate(frame.size)
        )
        if len(corners) == 2:
            return f"({xs[0]:.0f}, {ys[0]:.0f})"
        return box_text(
            (xs[0], ys[0], xs[1], ys[1]), None if frame.number == len(shown) - 1 else frame.number
        )

    def _filled(self, found: re.Match[str]) -> str:
        if not (self._boxes if found[0] == "<bbox>" else self._names):
            raise DriveLeoError(f"the text has a {found[0]} that its objects do not fill; give one for each.")
        if found[0] == "<bbox>":
            return ", ".join(self._box(*placed) for placed in self._boxes.popleft())
        return f"{self._names.popleft()}{' ' * found.string.startswith('<bbox>', found.end())}"

    def _converted(self, text: str) -> str:
        text = _POINTS.sub(r"<|box_start|>\1<|box_end|>", text)
        marked = [float(v) for found in _MARKED.findall(text) for v in re.findall(NUMBER, "".join(found))]
        if not marked and not _IN_JSON.search(text):
            return text
        # Qwen2.5-VL writes that key in pixels, and Qwen3-VL in thousandths.
        if not self._unit and (_IN_JSON.search(text) or max(marked) > 1000):
            raise DriveLeoError("nothing tells its boxes' unit; give --boxes pixels or --boxes thousandths.")
        return BoxStyle(resized=self._unit == "pixels").read(self._anchor, text)

    def in_pixels(self, text: str) -> str:
        if "<" not in text and "bbox_2d" not in text:
            return text
        text = _REFERENCE.sub(lambda found: found[1] + " <" * bool(found[2]), self._converted(text))
        text = OBJECT_TAG.sub(self._filled, text)
        for box in find_boxes(text):
            if (box.frame or 0) >= len(self._frames):
                raise DriveLeoError(f"{text[slice(*box.span)]} is in a picture that it lacks; name that too.")
        return text
