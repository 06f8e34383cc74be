"""What the processor asks of a family of bases: how a frame is cut, marked and given positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from drive_leo.prompts.tiling import Size, TileGrid
from drive_leo.prompts.turns import BoxStyle
from drive_leo.spec import Layout, ModelSpec


@dataclass(frozen=True)
class FrameMarkup:
    """`around` gives the text before each tile, and then the text after the last."""

    around: Callable[[TileGrid], list[str]]
    after_unlabelled: str
    after_labelled: str = "\n"


LEO_MARKUP = FrameMarkup(lambda grid: ["<img>", *[""] * (grid.tiles - 1), "</img>"], "\n")


class Framing(Protocol):
    @property
    def markup(self) -> FrameMarkup: ...

    @property
    def boxes(self) -> BoxStyle: ...

    def grid(
        self, spec: ModelSpec, layout: Layout, size: Size, budget: int, times: Sequence[float] = ()
    ) -> TileGrid:
        """How a frame of this width and height is cut, within `budget` tiles. With `times`, a video's."""

    def positions(self, ids: Sequence[int], grids: Sequence[TileGrid], layout: Layout) -> NDArray[np.int64]:
        """A root's positions, [axes, tokens]."""
