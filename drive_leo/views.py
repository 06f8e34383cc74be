"""What a model sees of a scene, for those who show it."""

from dataclasses import dataclass

from drive_leo.scenes import Frame

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright frame."""


@dataclass(frozen=True)
class FrameView:
    """A chosen frame and its tiles. `boxes` leaves the thumbnail out, and `tiles` counts it."""

    frame: Frame
    boxes: tuple[Box, ...]
    tiles: int


@dataclass(frozen=True)
class SceneView:
    """`tokens` is the length of the prompt before any question."""

    frames: tuple[FrameView, ...]
    tokens: int
    context: int
