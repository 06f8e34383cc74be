"""What a model sees of a scene, for those who show it."""

from dataclasses import dataclass

from drive_leo.scenes import Frame

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright frame."""


@dataclass(frozen=True)
class FrameView:
    """A chosen frame and its tiles. `boxes` leaves the thumbnail out, and `tiles` counts it.

    A frame that keeps its shape has one box, and `tiles` is what it takes of the budget. `tokens` is what
    it takes of the prompt, and `size` the width and height that it is brought to, where they are known.
    """

    frame: Frame
    boxes: tuple[Box, ...]
    tiles: int
    tokens: int | None = None
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class SceneView:
    """`tokens` is the length of the prompt before any question."""

    frames: tuple[FrameView, ...]
    tokens: int
    context: int
