"""From a model's spec to its config, by the sources' configs alone: no weights are read."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from drive_leo.checkpoints.sources import FAMILIES, LANGUAGE_MODELS, read_config
from drive_leo.errors import DriveLeoError
from drive_leo.model.config import DriveLeoConfig, EncoderConfig, from_transformers, to_transformers
from drive_leo.model.encoders import ENCODERS, side
from drive_leo.presets import read_yaml, shipped_folder
from drive_leo.spec import BASE_ENCODER, EncoderSpec, ModelSpec

DEFAULT_TOKEN_GRID = 16


def shipped_config(source: str) -> Any:
    """The shapes of the large presets' sources, for planning and benchmarks where no hub is in reach."""
    shapes = read_yaml(shipped_folder("shapes.yaml"))
    return to_transformers(shapes[source]) if source in shapes else read_config(source)


def build_config(spec: ModelSpec, config_of: Callable[[str], Any] = read_config) -> DriveLeoConfig:
    base = config_of(spec.base)
    family = FAMILIES.get(base.model_type)
    language = _language(spec.base, base.text_config if family else base, spec.context)
    language["tie_word_embeddings"] = bool(base.tie_word_embeddings)
    uses_base = [encoder.source == BASE_ENCODER for encoder in spec.encoders]
    if any(uses_base) and family is None:
        raise DriveLeoError(f"{spec.base} has no vision encoder of its own; name one in encoders.")
    backbones = [
        _backbone(encoder.source, base if own else config_of(encoder.source))
        for encoder, own in zip(spec.encoders, uses_base, strict=True)
    ]
    tile_size = spec.encoders[0].image_size or side(backbones[0].image_size)
    grid = spec.token_grid or DEFAULT_TOKEN_GRID
    if family:
        tile_size = side(base.vision_config.image_size) if any(uses_base) else tile_size
        own_grid = (
            side(base.vision_config.image_size)
            // side(base.vision_config.patch_size)
            // family.unshuffle(base)
        )
        grid = spec.token_grid or own_grid
        if any(uses_base) and grid != own_grid:
            raise DriveLeoError(f"The projector of {spec.base} needs token_grid={own_grid}; leave it unset.")
    encoders = [
        _encoder(
            encoder,
            backbone,
            tile_size,
            None if spec.architecture == "rose" else grid,
            family.projector_kind if family and own else "mlp",
        )
        for encoder, backbone, own in zip(spec.encoders, backbones, uses_base, strict=True)
    ]
    return DriveLeoConfig(
        architecture=spec.architecture,
        family=family.name if family else "text",
        language=language,
        encoders=[asdict(encoder) for encoder in encoders],
        tile_size=tile_size,
        token_grid=grid,
        merge=spec.merge,
        fusion=spec.fusion,
        rose=spec.rose.model_dump() if spec.architecture == "rose" else None,
    )


def _language(source: str, config: Any, context: int) -> dict[str, Any]:
    if config.model_type not in LANGUAGE_MODELS:
        raise DriveLeoError(
            f"{source} is built on {config.model_type}; a base must be InternVL, SmolVLM or a language model "
            f"of the kind {', '.join(LANGUAGE_MODELS)}. To only run it, use --model hf:{source}."
        )
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()) or config.attention_dropout:
        raise DriveLeoError(f"{source} uses sliding windows or attention dropout; choose another base.")
    if context > config.max_position_embeddings:
        raise DriveLeoError(
            f"context={context} is beyond the {config.max_position_embeddings} positions of {source}; "
            "lower it."
        )
    return from_transformers(config)


def _backbone(source: str, config: Any) -> Any:
    backbone = from_transformers(getattr(config, "vision_config", config))
    if backbone["model_type"] == "idefics3_vision":
        backbone["model_type"] = "smolvlm_vision"  # The same network under its earlier name.
    if backbone["model_type"] not in ENCODERS:
        raise DriveLeoError(
            f"{source} is a {config.model_type} model, which is not a known encoder; choose InternViT, "
            "SigLIP, SAM, DINOv2, ConvNeXt or CLIP."
        )
    if backbone["model_type"] == "siglip_vision_model":
        backbone["vision_use_head"] = False
    if getattr(config, "vision_feature_layer", -1) != -1:
        raise DriveLeoError(f"{source} takes features from an inner layer; choose a base that uses the last.")
    return to_transformers(backbone)


def _encoder(
    spec: EncoderSpec, backbone: Any, tile_size: int, grid: int | None, projector: str
) -> EncoderConfig:
    """`grid` is the side of the square of tokens that it must give, or None to keep every patch."""
    kind = ENCODERS[backbone.model_type]
    stride = kind.stride(backbone)
    native = side(backbone.image_size)
    # By default, the largest size within the tile at which the patches divide into the tokens.
    fitting = max(1, tile_size // (stride * grid)) * stride * grid if grid else native
    size = spec.image_size or (native if kind.fixed_size else fitting)
    if backbone.model_type == "sam_vision_model":
        backbone.image_size = size
    elif kind.fixed_size and size != native:
        raise DriveLeoError(
            f"The encoder {spec.source} runs only at {native} px; leave its image_size unset."
        )
    if grid and size % (stride * grid):
        raise DriveLeoError(
            f"At {size} px, the patches of the encoder {spec.source} do not divide into {grid} × {grid} "
            f"tokens; set its image_size to a multiple of {stride * grid}."
        )
    return EncoderConfig(from_transformers(backbone), size, size // stride // grid if grid else 1, projector)
