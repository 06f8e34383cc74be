"""Qwen2.5-VL, and what its successors keep of it: frames of any shape, with positions on three axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from drive_leo.errors import DriveLeoError
from drive_leo.families.family import Family
from drive_leo.inputs import Tiles, moved
from drive_leo.model.attention import ATTENTION_NAME
from drive_leo.model.config import EncoderConfig
from drive_leo.model.encoders import OPENAI, Colour, EncoderKind, VisionEncoder
from drive_leo.prompts.markup import FrameMarkup
from drive_leo.prompts.tiling import Size, TileGrid, Video, WholeFrame
from drive_leo.prompts.turns import BoxStyle
from drive_leo.spec import BASE_ENCODER, TILE_SIDE, VISUAL_TOKEN, Layout, ModelSpec

START, END = "<|vision_start|>", "<|vision_end|>"
BOX = "<|box_start|>({},{}),({},{})<|box_end|>"
_MOST_ASPECT = 200


class _Mergers(nn.Module):
    """The encoder's own projectors: the last layer's, and those of any inner layers, side by side."""

    def __init__(self, merger: nn.Module, deeper: Sequence[nn.Module], channels: int) -> None:
        super().__init__()
        self.merger, self.deepstack_merger_list, self.channels = merger, nn.ModuleList(deeper), channels

    def forward(self, features: Tensor) -> Tensor:
        mergers = [self.merger, *self.deepstack_merger_list]
        parts = zip(mergers, features.chunk(len(mergers), -1), strict=True)
        tokens = torch.cat([merge(part.reshape(-1, self.channels)) for merge, part in parts], -1)
        return tokens.view(*features.shape[:-1], tokens.shape[-1])


class _Encoder(VisionEncoder):
    """Its mergers move to the bridge, where they can learn while the encoder is frozen and cached."""

    def __init__(self, config: EncoderConfig, kind: EncoderKind) -> None:
        super().__init__(config, kind)
        backbone, width = self.backbone, self.width
        deeper = list(getattr(backbone, "deepstack_merger_list", ()))
        # In a tuple, so that it is not a part of this module too.
        self._projector = (_Mergers(backbone.merger, deeper, backbone.config.hidden_size),)
        backbone.merger = _Regroup(width)
        if deeper:
            backbone.deepstack_merger_list = nn.ModuleList(_Regroup(width) for _ in deeper)
        self.width = width * (1 + len(deeper))

    def projector(self) -> nn.Module:
        return self._projector[0]

    def token_grid(self, tile: Tensor) -> tuple[int, int]:
        side = self.settings.image_size // TILE_SIDE
        return tile.shape[1] // side, tile.shape[2] // side

    def _patches(self, tile: Tensor) -> Tensor:
        """[3 or 6, height, width] → [patches, values], a token's together. A still is its frame twice."""
        config = self.backbone.config
        rows, columns = self.token_grid(tile)
        within = config.spatial_merge_size, config.patch_size
        pixels = self.normalised(
            tile.unflatten(0, (-1, 3)).float() / 255, (config.image_mean, config.image_std)
        )
        patches = pixels.view(-1, 3, rows, *within, columns, *within).permute(2, 5, 3, 6, 1, 0, 4, 7)
        return patches.expand(-1, -1, -1, -1, -1, config.temporal_patch_size, -1, -1).flatten(4).flatten(0, 3)

    def forward(self, tiles: Tiles) -> Any:
        """One [tokens, width] for each frame, in reading order."""
        grids = [self.token_grid(tile) for tile in tiles]
        factor = self.settings.unshuffle
        shapes = torch.tensor([[1, rows * factor, columns * factor] for rows, columns in grids])
        patches = torch.cat([self._patches(tile) for tile in tiles])
        output = self.backbone(patches, grid_thw=moved(shapes, patches.device))
        features = torch.cat([output.pooler_output, *(output.get("deepstack_features") or ())], -1)
        return features.split([rows * columns for rows, columns in grids])


class _Regroup(nn.Module):
    """Stands where a merger was, and only joins each token's patches."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, patches: Tensor) -> Tensor:
        return patches.reshape(-1, self.width)


class _LanguageModel(PreTrainedModel):  # type: ignore[misc]
    """transformers joins these text models to an output layer only together with their encoder."""

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_attention_backend = True
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = AutoModel.from_config(config, dtype=torch.get_default_dtype())
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


def encoder_kind(model_class: str, mean_and_std: tuple[Colour, Colour]) -> EncoderKind:
    return EncoderKind(model_class, mean_and_std, fixed_size=True, module=_Encoder)


def _image_options(layout: Layout, budget: int) -> dict[str, Any]:
    assert layout.pixel_range
    fewest, most = layout.pixel_range
    most = min(most, budget * layout.tile_size**2)
    return {"size": {"shortest_edge": min(fewest, most), "longest_edge": most}}


@dataclass(frozen=True)
class Qwen(Family):
    """`usual_pixels` is the publisher's range, for a checkpoint that lacks its processor's settings."""

    usual_pixels: tuple[int, int] = (3136, 12845056)

    def objection(self, spec: ModelSpec) -> str | None:
        if spec.architecture != "leo":
            return "ROSE cannot rotate its language model; choose a base of another family"
        if spec.encoders[0].source != BASE_ENCODER:
            return "its positions come from its own encoder; put base first in encoders"
        if (spec.merge, spec.fusion) != ("interleave", "post"):
            return (
                "a second encoder's tokens need partners to take positions from; leave merge and fusion unset"
            )
        if spec.tiling not in ("dynamic", "none"):
            return "it sees each frame whole; set tiling to dynamic, and choose the size with max_tiles"
        return None

    def backbone(self, config: Any) -> dict[str, Any]:
        vision, settings = config.vision_config, getattr(config, "preprocessor", {})
        mean, std = self.encoder_kind(vision.model_type).mean_and_std
        return super().backbone(config) | {
            "image_size": TILE_SIDE * vision.patch_size * vision.spatial_merge_size,
            "image_mean": list(settings.get("image_mean", mean)),
            "image_std": list(settings.get("image_std", std)),
        }

    def pixel_range(self, config: Any) -> tuple[int, int]:
        settings = getattr(config, "preprocessor", {})
        size = settings.get("size") or {}
        return (
            settings.get("min_pixels") or size.get("shortest_edge") or self.usual_pixels[0],
            settings.get("max_pixels") or size.get("longest_edge") or self.usual_pixels[1],
        )

    def grid(
        self, spec: ModelSpec, layout: Layout, size: Size, budget: int, times: Sequence[float] = ()
    ) -> TileGrid:
        if max(size) > _MOST_ASPECT * min(size):
            raise DriveLeoError(
                f"A frame of {size[0]} × {size[1]} px is too thin for {self.title}; replace it."
            )
        side, budget = layout.tile_size // TILE_SIDE, budget if spec.tiling == "dynamic" else 1
        height, width = self.resized(layout, size, budget, len(times))
        columns, rows = width // side, height // side
        return Video(columns, rows, times=tuple(times)) if times else WholeFrame(columns, rows)

    def resized(self, layout: Layout, size: Size, budget: int, video_frames: int) -> tuple[int, int]:
        """A frame's height and width in the model's eyes."""
        pixels, side = _image_options(layout, budget)["size"], layout.tile_size // TILE_SIDE
        height, width = smart_resize(size[1], size[0], side, pixels["shortest_edge"], pixels["longest_edge"])
        return height, width

    def runs(self, grid: TileGrid, layout: Layout) -> list[list[int]]:
        """For each unbroken run of a shot's tokens, its pictures' positions in time. Here, by the clock."""
        if not isinstance(grid, Video):
            return [[0]]
        rate = layout.positions_a_second or 1
        return [[int(round((time - grid.times[0]) * rate, 6)) for time, _ in grid.steps]]

    def positions(self, ids: Sequence[int], grids: Sequence[TileGrid], layout: Layout) -> NDArray[np.int64]:
        """A frame's tokens have its time, their row and their column. Text goes on from the largest."""
        parts, index, position = [], 0, 0
        for grid in grids:
            for times in self.runs(grid, layout):
                words = ids.index(VISUAL_TOKEN, index) - index
                cells = np.indices((len(times), grid.rows, grid.columns)).reshape(3, -1)
                cells[0] = np.take(times, cells[0])
                # A further encoder's token stands beside its partner, and takes its position.
                cells = cells.repeat(layout.tokens_per_tile // TILE_SIDE**2, axis=1)
                parts += [position + np.tile(np.arange(words), (3, 1)), position + words + cells]
                index += words + cells.shape[1]
                position += words + int(cells.max()) + 1
        return np.concatenate([*parts, position + np.tile(np.arange(len(ids) - index), (3, 1))], axis=1)

    def language_model(self, config: Any) -> Any:
        return _LanguageModel._from_config(
            config, attn_implementation=ATTENTION_NAME, dtype=torch.get_default_dtype()
        )

    def language_inputs(self, embeddings: Tensor, positions: Tensor, config: Any) -> dict[str, Any]:
        return {"inputs_embeds": embeddings[None], "position_ids": positions.expand(3, -1)[:, None]}


def _around(grid: TileGrid) -> list[str]:
    return [START, *[""] * (len(grid.steps) - 1 if isinstance(grid, Video) else 0), END]


SHARED: dict[str, Any] = {
    "unshuffle": lambda config: int(config.vision_config.spatial_merge_size),
    "projector_kind": "own",
    "language": "model.language_model",
    "encoder": "model.visual",
    "projector": "model.visual",
    "projector_parts": ("merger", "deepstack_merger_list"),
    "image_options": _image_options,
}

FAMILY = Qwen(
    name="qwen2_5_vl",
    title="Qwen2.5-VL",
    markup=FrameMarkup(_around, "", ""),
    boxes=BoxStyle(BOX, resized=True),
    own_encoder=encoder_kind("Qwen2_5_VisionTransformerPretrainedModel", OPENAI),
    language_models=("qwen2_5_vl_text",),
    **SHARED,
)
