"""What a family of bases says about itself. The defaults suit one with square tiles and counted positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForCausalLM

from drive_leo.model.attention import ATTENTION_NAME
from drive_leo.model.config import EncoderConfig, from_transformers
from drive_leo.model.encoders import ENCODERS, EncoderKind, VisionEncoder
from drive_leo.prompts.markup import LEO_MARKUP, FrameMarkup
from drive_leo.prompts.tiling import TILINGS, Size, TileGrid
from drive_leo.prompts.turns import BoxStyle
from drive_leo.spec import Layout, ModelSpec

LANGUAGE_MODELS = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class Wrapper:
    """A publisher's own class around a base, whose config is under `config_key` and weights under `prefix`.

    `template` is its chat template, and `images` gives its image processor's settings from its config.
    """

    config_key: str
    prefix: str
    template: str
    images: Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Family:
    """`language`, `encoder` and `projector` are where transformers' model keeps those parts.

    `projector_parts` names the projector's modules where they lie inside the encoder, and `more_projections`
    the layers that LoRA adapts beyond the usual seven. `image_options` is what makes transformers' image
    processor treat a frame as we do, given the layout and the frame's share of `max_tiles`. `packages` is
    what else transformers' processor needs. `own_encoder` is one that no other base can use.
    """

    name: str
    unshuffle: Callable[[Any], int]
    projector_kind: str
    language: str
    encoder: str
    projector: str
    title: str = ""
    markup: FrameMarkup = LEO_MARKUP
    boxes: BoxStyle = field(default_factory=BoxStyle)
    own_encoder: EncoderKind | None = None
    language_models: tuple[str, ...] = LANGUAGE_MODELS
    projector_parts: tuple[str, ...] = ()
    more_projections: tuple[str, ...] = ()
    image_options: Callable[[Layout, int], dict[str, Any]] = lambda layout, budget: {}
    packages: tuple[str, ...] = ()

    @property
    def sees(self) -> bool:
        return bool(self.encoder)

    # Opening a checkpoint, and writing it back

    def objection(self, spec: ModelSpec) -> str | None:
        """Why this design cannot stand on such a base, and what to do instead."""
        return "it takes no video; set video to false, and frame_times to true" if spec.video else None

    def backbone(self, config: Any) -> dict[str, Any]:
        """The config of the checkpoint's own encoder."""
        return from_transformers(config.vision_config)

    def pixel_range(self, config: Any) -> tuple[int, int] | None:
        """The fewest and most pixels of a frame, if frames keep their shape."""
        return None

    def their_name(self, name: str) -> str:
        """What transformers' own model calls a weight of a model that has the base's encoder alone."""
        places = {
            "language_model.model.": f"{self.language}.",
            "language_model.": "",
            "encoders.0.backbone.": f"{self.encoder}.",
            "bridge.projectors.0.": f"{self.projector}.",
        }
        ours = next(place for place in places if name.startswith(place))
        return places[ours] + name.removeprefix(ours)

    def video_options(self, layout: Layout, budget: int, frames: int) -> dict[str, Any]:
        """What makes transformers' video processor size a video of so many frames as we do."""
        return self.image_options(layout, budget)

    def card_lines(self, layout: Layout, budget: int) -> tuple[str, str]:
        """Python for a model card, before and after the processor, where `image_options` is not enough."""
        return "", ""

    # The prompt

    def grid(
        self, spec: ModelSpec, layout: Layout, size: Size, budget: int, times: Sequence[float] = ()
    ) -> TileGrid:
        return TILINGS[spec.tiling](spec, size, layout.tile_size, budget)

    def positions(self, ids: Sequence[int], grids: Sequence[TileGrid], layout: Layout) -> NDArray[np.int64]:
        return np.arange(len(ids))[None]

    # The networks

    def encoder_kind(self, model_type: str) -> EncoderKind:
        return ENCODERS.get(model_type, self.own_encoder) or ENCODERS[model_type]

    def make_encoder(self, config: EncoderConfig) -> VisionEncoder:
        kind = self.encoder_kind(config.backbone["model_type"])
        return (kind.module or VisionEncoder)(config, kind)

    def language_model(self, config: Any) -> Any:
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation=ATTENTION_NAME, dtype=torch.get_default_dtype()
        )
        if model.model.rotary_emb.rope_type == "dynamic":
            # It differs only past the longest context that we allow, and stops a GPU at every pass to check.
            model.model.rotary_emb.rope_type = "default"
        return model

    def language_inputs(self, embeddings: Tensor, positions: Tensor, config: Any) -> dict[str, Any]:
        return {"inputs_embeds": embeddings[None], "position_ids": positions}
