"""Qwen3-VL, which also adds inner layers of its encoder into the first layers of its language model."""

from typing import Any

import torch
from torch import Tensor

from drive_leo.families.qwen2_5_vl import SHARED, Qwen, encoder_kind
from drive_leo.model.encoders import HALVES

PIXELS = (65536, 16777216)


class _Qwen3Vl(Qwen):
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
    usual_pixels=PIXELS,
    **SHARED,
)
