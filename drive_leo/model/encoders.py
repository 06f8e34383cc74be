"""Vision encoders. Each resizes and normalises uint8 tiles itself, and gives a square of tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from drive_leo.inputs import Tiles, moved
from drive_leo.model.config import EncoderConfig, to_transformers
from drive_leo.model.sam_attention import use_lean_attention

Colour = tuple[float, float, float]
IMAGENET: tuple[Colour, Colour] = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALVES: tuple[Colour, Colour] = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
OPENAI: tuple[Colour, Colour] = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


def side(size: Any) -> int:
    """Configs give a square's size as one number or as two."""
    return int(size if isinstance(size, int) else size[0])


@dataclass(frozen=True)
class EncoderKind:
    """What differs between transformers' vision models. `fixed_size` ones run at their config's size.

    `module` is a subclass of VisionEncoder, for one that takes frames in their own shape.
    """

    model_class: str
    mean_and_std: tuple[Colour, Colour]
    stride: Callable[[Any], int] = lambda config: side(config.patch_size)
    channels: Callable[[Any], int] = lambda config: int(config.hidden_size)
    call: Mapping[str, Any] = field(default_factory=dict)
    fixed_size: bool = False
    adapt: Callable[[Any], None] = lambda backbone: None
    module: "type[VisionEncoder] | None" = None


def _convnext(model_class: str) -> EncoderKind:
    return EncoderKind(
        model_class,
        IMAGENET,
        stride=lambda config: int(config.patch_size * 2 ** (config.num_stages - 1)),
        channels=lambda config: int(config.hidden_sizes[-1]),
    )


ENCODERS = {
    "internvl_vision": EncoderKind("InternVLVisionModel", IMAGENET, fixed_size=True),
    "smolvlm_vision": EncoderKind("SmolVLMVisionTransformer", HALVES, fixed_size=True),
    "sam_vision_model": EncoderKind(
        "SamVisionModel",
        IMAGENET,
        channels=lambda config: int(config.output_channels),
        fixed_size=True,
        adapt=use_lean_attention,
    ),
    "siglip_vision_model": EncoderKind("SiglipVisionModel", HALVES, call={"interpolate_pos_encoding": True}),
    "clip_vision_model": EncoderKind("CLIPVisionModel", OPENAI, call={"interpolate_pos_encoding": True}),
    "dinov2": EncoderKind("Dinov2Model", IMAGENET),
    "convnext": _convnext("ConvNextModel"),
    "convnextv2": _convnext("ConvNextV2Model"),
}


class VisionEncoder(nn.Module):
    def __init__(self, config: EncoderConfig, kind: EncoderKind) -> None:
        super().__init__()
        backbone_config = to_transformers(config.backbone)
        self.settings, self.kind = config, kind
        model_class = getattr(transformers, self.kind.model_class)
        self.backbone = model_class._from_config(backbone_config, dtype=torch.get_default_dtype())
        self.kind.adapt(self.backbone)
        self.patches = config.image_size // self.kind.stride(backbone_config)
        self.grid = self.patches // config.unshuffle
        self.width = self.kind.channels(backbone_config) * config.unshuffle**2

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def train(self, mode: bool = True) -> Self:
        # A frozen encoder gives one answer for a tile, so its dropout stays off.
        return super().train(mode and not self.frozen)

    def projector(self) -> str | nn.Module:
        """The kind of projector that follows it, or the one that it brings along."""
        return self.settings.projector

    def token_grid(self, tile: Tensor) -> tuple[int, int]:
        """The rows and columns of tokens that it makes of a tile."""
        return self.grid, self.grid

    def normalised(self, pixels: Tensor, mean_and_std: tuple[Sequence[float], Sequence[float]]) -> Tensor:
        mean, std = moved(torch.tensor(mean_and_std), pixels.device)[..., None, None]
        return ((pixels - mean) / std).to(self.backbone.dtype)

    def pixels(self, tiles: Tiles) -> Tensor:
        """uint8 tiles as the backbone takes them, stretched to its square."""
        if not isinstance(tiles, Tensor):
            return torch.cat([self.pixels(tile[None]) for tile in tiles])
        # Of a video's two frames, it sees the later.
        pixels, size = tiles[:, -3:].float() / 255, self.settings.image_size
        if pixels.shape[2:] != (size, size):
            pixels = F.interpolate(
                pixels, (size, size), mode="bilinear", antialias=size < max(pixels.shape[2:])
            )
        # With channels first, patches come out transposed, and stay so through every layer's norms and sums.
        return self.normalised(pixels, self.kind.mean_and_std).contiguous(memory_format=torch.channels_last)

    def forward(self, tiles: Tiles) -> Tensor:
        """uint8 [tiles, 3, size, size] → [tiles, grid², width], in reading order."""
        features = self.backbone(pixel_values=self.pixels(tiles), **self.kind.call).last_hidden_state
        factor = self.settings.unshuffle
        if features.ndim == 4:
            return F.pixel_unshuffle(features, factor).flatten(2).transpose(1, 2).contiguous()
        # Class tokens come first. Channels stay innermost, as InternVL's and SmolVLM's projectors expect.
        patches = features[:, -(self.patches**2) :].reshape(
            -1, self.grid, factor, self.grid, factor, features.shape[-1]
        )
        return patches.transpose(2, 3).reshape(-1, self.grid**2, self.width)


def beside_first(first: VisionEncoder, features: Sequence[Any], tiles: Tiles) -> list[Tensor]:
    """Each encoder's features of the tiles, token for token with those of the first.

    If that one keeps a frame's shape, the others' squares are resampled to it, and the frames are joined.
    """
    if first.kind.module is None:
        return list(features)

    def resampled(square: Tensor, tile: Tensor) -> Tensor:
        image = square.T.unflatten(1, (first.grid, first.grid))[None].float()
        fitted = F.interpolate(image, first.token_grid(tile), mode="bilinear", antialias=True)
        return fitted[0].flatten(1).T.to(square.dtype)

    others = ([resampled(*pair) for pair in zip(each, tiles, strict=True)] for each in features[1:])
    return [torch.cat(list(each))[None] for each in (features[0], *others)]
