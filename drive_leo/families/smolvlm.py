"""SmolVLM and SmolVLM2, which are small enough for a laptop."""

from typing import Any

from PIL import Image

from drive_leo.families.family import Family
from drive_leo.model.encoders import HALVES, EncoderKind
from drive_leo.prompts.markup import FrameMarkup
from drive_leo.prompts.tiling import TileGrid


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


class _SmolVlm(Family):
    def backbone(self, config: Any) -> dict[str, Any]:
        # Idefics3's encoder is the same network under its earlier name.
        return super().backbone(config) | {"model_type": "smolvlm_vision"}


FAMILY = _SmolVlm(
    name="smolvlm",
    title="SmolVLM",
    unshuffle=lambda config: int(config.scale_factor),
    projector_kind="linear",
    language="model.text_model",
    encoder="model.vision_model",
    projector="model.connector.modality_projection.proj",
    markup=FrameMarkup(_around, ""),
    encoder_kinds={"smolvlm_vision": EncoderKind("SmolVLMVisionTransformer", HALVES, fixed_size=True)},
    image_options=lambda layout, budget: {
        "do_resize": False,
        "do_image_splitting": budget > 1,
        "resample": int(Image.Resampling.BICUBIC),
    },
)
