"""Qwen3-VL, which also adds inner layers of its encoder into the first layers of its language model."""

from typing import Any

import torch
from torch import Tensor

from drive_leo.families.qwen2_5_vl import BOX, END, SHARED, START, Qwen, encoder_kind
from drive_leo.model.encoders import HALVES
from drive_leo.prompts.markup import FrameMarkup
from drive_leo.prompts.tiling import Size, TileGrid, Video
from drive_leo.prompts.turns import BoxStyle
from drive_leo.spec import TILE_SIDE, Layout

_VIDEO_PIXELS = (4096, 25165824)
"""The publisher's range for all of a video's frames together."""


def _around(grid: TileGrid) -> list[str]:
    if not isinstance(grid, Video):
        return [START, END]
    steps = [f"<{(first + second) / 2:.1f} seconds>{START}" for first, second in grid.steps]
    return [steps[0], *(END + step for step in steps[1:]), END]


class Qwen3(Qwen):
    """From the third generation on, each step of a video is a picture of its own, after its time in words."""

    def video_options(self, layout: Layout, budget: int, frames: int) -> dict[str, Any]:
        most = self.image_options(layout, budget)["size"]["longest_edge"] * (frames + frames % 2)
        size = {"shortest_edge": _VIDEO_PIXELS[0], "longest_edge": min(most, _VIDEO_PIXELS[1])}
        return {"size": size, "cap_pixels_per_frame": False}

    def resized(self, layout: Layout, size: Size, budget: int, video_frames: int) -> tuple[int, int]:
        if not video_frames:
            return super().resized(layout, size, budget, video_frames)
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        pixels, side = self.video_options(layout, budget, video_frames)["size"], layout.tile_size // TILE_SIDE
        height, width = smart_resize(video_frames, size[1], size[0], 2, side, *pixels.values())
        return height, width

    def runs(self, grid: TileGrid, layout: Layout) -> list[list[int]]:
        return [[0]] * len(grid.tokens(layout))


SHARED_3: dict[str, Any] = SHARED | {
    "markup": FrameMarkup(_around, "", ""),
    "boxes": BoxStyle(BOX),
    "usual_pixels": (65536, 16777216),
}


class _Qwen3Vl(Qwen3):
    def language_inputs(self, embeddings: Tensor, positions: Tensor, config: Any) -> dict[str, Any]:
        """The additions lie beside the embeddings, and are zero for words and a second encoder's tokens."""
        embeddings, *additions = embeddings.split(config.hidden_size, -1)
        inputs = super().language_inputs(embeddings, positions, config)
        if not additions:
            return inputs
        everywhere = torch.ones(1, len(embeddings), dtype=torch.bool, device=embeddings.device)
        return inputs | {"deepstack_visual_embeds": additions, "visual_pos_masks": everywhere}


FAMILY = _Qwen3Vl(
    name="qwen3_vl",
    title="Qwen3-VL",
    own_encoder=encoder_kind("Qwen3VLVisionModel", HALVES),
    language_models=("qwen3_vl_text",),
    **SHARED_3,
)
