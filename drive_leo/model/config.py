"""The config that Leo and ROSE are built from."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from drive_leo.spec import Layout


@dataclass(frozen=True)
class EncoderConfig:
    """`backbone` is a transformers config, as a dict. `projector` is a key of PROJECTORS, or `own`."""

    backbone: dict[str, Any]
    image_size: int
    unshuffle: int
    projector: str = "mlp"


def to_transformers(config: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**config)


def from_transformers(config: Any) -> dict[str, Any]:
    """Without where it came from or how it was stored, neither of which changes the network."""
    incidental = ("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version")
    return {key: value for key, value in config.to_dict().items() if key not in incidental}


class DriveLeoConfig(PreTrainedConfig):
    """`token_grid` is the side of the square of tokens that each encoder makes of a tile.

    `motion_encoder` is the index of the one whose patches are matched from frame to frame, if any.
    """

    model_type = "drive_leo"

    architecture: str = "leo"
    family: str = "text"
    language: dict[str, Any] | None = None
    encoders: list[dict[str, Any]] | None = None
    tile_size: int = 448
    token_grid: int = 16
    merge: str = "interleave"
    fusion: str = "post"
    motion_encoder: int | None = None
    rose: dict[str, int] | None = None
    pixel_range: list[int] | None = None

    def encoder_configs(self) -> list[EncoderConfig]:
        return [EncoderConfig(**encoder) for encoder in self.encoders or ()]

    def language_config(self) -> Any:
        return to_transformers(self.language or {})

    def layout(self) -> Layout:
        streams = len(self.encoder_configs()) if self.merge in ("interleave", "append") else 1
        tokens = 0 if self.architecture == "rose" else streams * self.token_grid**2
        pixels = (self.pixel_range[0], self.pixel_range[1]) if self.pixel_range else None
        rate = self.encoder_configs()[0].backbone.get("tokens_per_second")
        return Layout(self.tile_size, tokens, pixels, rate)
