"""SmolVLM and SmolVLM2, which are small enough for a laptop."""

from typing import Any

from PIL import Image

from drive_leo.families.family import Family
from drive_leo.prompts.markup import FrameMarkup
from drive_leo.prompts.tiling import TileGrid
from drive_leo.spec import Layout


def _around(grid: TileGrid) -> list[str]:
    edge = "<fake_token_around_image>"
    if grid.tiles == 1:
        return [f"{edge}<global-img>", edge]
    cells = [
        "\n" * (row > 1 and column == 1) + f"{edge}<row_{row}_col_{column}>"
        for row in range(1, grid.rows + 1)
        for column in range(1, grid.columns + 1)
    ]
    return [*cells, f"\n\n{edge}<global-img>", edge]


_FIT_TO_GRID = """
# The processor's own grid depends on a frame's size. Training took the one nearest its shape.
tile, budget, (width, height) = {tile}, {budget}, frames[0].size
grids = [(across, down) for across in range(1, budget + 1) for down in range(1, budget // across + 1)]
grids.sort(key=lambda g: g[0] * g[1] * (-1 if 2 * width * height > g[0] * g[1] * tile**2 else 1))
across, down = min(grids, key=lambda g: abs(width / height - g[0] / g[1]))
whole = [frame.resize((tile, tile), Image.BICUBIC) for frame in frames]
frames = [frame.resize((across * tile, down * tile), Image.BICUBIC) for frame in frames]"""

_THUMBNAILS = """\
# The thumbnails come from the frames themselves, and not from their grids.
thumbnails = processor.image_processor(whole, do_resize=False, do_image_splitting=False, return_tensors='pt')
inputs['pixel_values'][0].unflatten(0, (len(frames), -1))[:, -1] = thumbnails['pixel_values'][0]"""


class _SmolVlm(Family):
    def backbone(self, config: Any) -> dict[str, Any]:
        # Idefics3's encoder is the same network under its earlier name.
        return super().backbone(config) | {"model_type": "smolvlm_vision"}

    def card_lines(self, layout: Layout, budget: int) -> tuple[str, str]:
        sizes = {"tile": layout.tile_size, "budget": budget}
        return (_FIT_TO_GRID.format(**sizes), _THUMBNAILS) if budget > 1 else ("", "")


FAMILY = _SmolVlm(
    name="smolvlm",
    title="SmolVLM",
    packages=("num2words",),
    unshuffle=lambda config: int(config.scale_factor),
    projector_kind="linear",
    language="model.text_model",
    encoder="model.vision_model",
    projector="model.connector.modality_projection.proj",
    markup=FrameMarkup(_around, ""),
    image_options=lambda layout, budget: {
        "do_resize": False,
        "do_image_splitting": budget > 1,
        "resample": int(Image.Resampling.BICUBIC),
    },
)
