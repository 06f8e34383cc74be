"""How each family of base model was taught to see a frame in its prompt."""

from collections.abc import Callable
from dataclasses import dataclass

from drive_leo.prompts.tiling import TileGrid


@dataclass(frozen=True)
class FrameMarkup:
    """`around` gives the text before each tile, and then the text after the last."""

    around: Callable[[TileGrid], list[str]]
    after_unlabelled: str


def _internvl(grid: TileGrid) -> list[str]:
    return ["<img>", *[""] * (grid.tiles - 1), "</img>"]


def _smolvlm(grid: TileGrid) -> list[str]:
    edge = "<fake_token_around_image>"
    if grid.tiles == 1:
        return [f"{edge}<global-img>", edge]
    cells = [
        "\n" * (row > 1 and column == 1) + f"{edge}<row_{row}_col_{column}>"
        for row in range(1, grid.rows + 1)
        for column in range(1, grid.columns + 1)
    ]
    return [*cells, f"\n\n{edge}<global-img>", edge]


FRAME_MARKUP = {
    "internvl": FrameMarkup(_internvl, "\n"),
    "smolvlm": FrameMarkup(_smolvlm, ""),
    # A language model that has never seen an image learns Leo's own marks, as text.
    "text": FrameMarkup(_internvl, "\n"),
}
