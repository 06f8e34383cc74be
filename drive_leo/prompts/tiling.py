"""Cutting a frame into square tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from drive_leo.spec import TILE_SIDE, Layout, ModelSpec

Size = tuple[int, int]
Item = TypeVar("Item")


@dataclass(frozen=True)
class TileGrid:
    """Tiles in reading order, then a thumbnail if there are several. `overlap` is a share of a tile."""

    columns: int
    rows: int
    overlap: float = 0.0

    @property
    def tiles(self) -> int:
        cells = self.columns * self.rows
        return cells + (cells > 1)

    def canvas(self, tile_size: int) -> tuple[Size, list[tuple[int, int, int, int]]]:
        """The size that the frame is stretched to, and each tile's left, top, right and bottom on it."""
        stride = round(tile_size * (1 - self.overlap))
        boxes = [
            (column * stride, row * stride, column * stride + tile_size, row * stride + tile_size)
            for row in range(self.rows)
            for column in range(self.columns)
        ]
        return boxes[-1][2:], boxes

    def tokens(self, layout: Layout) -> list[int]:
        """How many tokens each of the pictures that it cuts takes in the prompt."""
        return [layout.tokens_per_tile] * self.tiles


@dataclass(frozen=True)
class WholeFrame(TileGrid):
    """A frame that keeps its shape: one picture of `columns` by `rows` tokens."""

    @property
    def tiles(self) -> int:
        return -(-self.columns * self.rows // TILE_SIDE**2)

    def canvas(self, tile_size: int) -> tuple[Size, list[tuple[int, int, int, int]]]:
        size = self.columns * tile_size // TILE_SIDE, self.rows * tile_size // TILE_SIDE
        return size, [(0, 0, *size)]

    def tokens(self, layout: Layout) -> list[int]:
        return [self.columns * self.rows * layout.tokens_per_tile // TILE_SIDE**2]


@dataclass(frozen=True)
class Video(WholeFrame):
    """Whole frames at these `times`, in steps of two. A last odd frame is repeated."""

    times: tuple[float, ...] = ()

    @property
    def steps(self) -> list[tuple[float, float]]:
        return in_pairs(self.times)

    @property
    def tiles(self) -> int:
        return super().tiles * len(self.steps)

    def tokens(self, layout: Layout) -> list[int]:
        return super().tokens(layout) * len(self.steps)


def in_pairs(items: Sequence[Item]) -> list[tuple[Item, Item]]:
    return list(zip(items[::2], [*items[1::2], items[-1]], strict=False))


def nearest_grid(size: Size, tile_size: int, budget: int) -> TileGrid:
    """The grid nearest in aspect ratio. Of equals, a larger one wins if the frame half fills it."""
    width, height = size
    grids = [(c, r) for c in range(1, budget + 1) for r in range(1, budget // c + 1)]

    def rank(grid: Size) -> tuple[float, int]:
        cells = grid[0] * grid[1]
        filled = 2 * width * height > cells * tile_size**2
        return abs(width / height - grid[0] / grid[1]), -cells if filled else cells

    return TileGrid(*min(grids, key=rank))


TILINGS: dict[str, Callable[[ModelSpec, Size, int, int], TileGrid]] = {
    "dynamic": lambda spec, size, tile_size, budget: nearest_grid(size, tile_size, budget),
    "none": lambda spec, *_: TileGrid(1, 1),
    "grid": lambda spec, *_: TileGrid(*spec.grid),
    "overlap": lambda spec, *_: TileGrid(spec.grid[0], spec.grid[1], spec.overlap),
}


def cut_tiles(image: Image.Image, grid: TileGrid, tile_size: int) -> NDArray[np.uint8]:
    """An RGB image as [tiles, 3, height, width]."""
    size, boxes = grid.canvas(tile_size)
    canvas = image.resize(size, Image.Resampling.BICUBIC)
    tiles = [canvas.crop(box) for box in boxes]
    if len(tiles) > 1:
        tiles.append(image.resize((tile_size, tile_size), Image.Resampling.BICUBIC))
    return np.stack([np.asarray(tile).transpose(2, 0, 1) for tile in tiles])
