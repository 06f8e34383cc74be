"""From a model's spec to its config, by the sources' configs alone: no weights are read."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from drive_leo.checkpoints.sources import located, read_config
from drive_leo.errors import DriveLeoError
from drive_leo.families import BY_NAME, family_of, known_bases
from drive_leo.families.family import Family
from drive_leo.model.config import DriveLeoConfig, EncoderConfig, from_transformers, to_transformers
from drive_leo.model.encoders import ENCODERS, side
from drive_leo.model.motion import MATCHED_ENCODER
from drive_leo.presets import read_yaml, shipped_folder
from drive_leo.spec import BASE_ENCODER, TILE_SIDE, EncoderSpec, ModelSpec


def shipped_config(source: str) -> Any:
    """The shapes of the large presets' sources, for planning and benchmarks where no hub is in reach."""
    shapes = read_yaml(shipped_folder("shapes.yaml"))
    name = located(source)[0]
    return to_transformers(shapes[name]) if name in shapes else read_config(source)


def build_config(spec: ModelSpec, config_of: Callable[[str], Any] = read_config) -> DriveLeoConfig:
    """Whether the output layer is tied is the config's word here; `assemble` takes it from the weights."""
    base = config_of(spec.pinned(spec.base))
    family = family_of(base)
    language = _language(spec.base, base, family) | {"tie_word_embeddings": bool(base.tie_word_embeddings)}
    uses_base = [encoder.source == BASE_ENCODER for encoder in spec.encoders]
    if any(uses_base) and not family.sees:
        raise DriveLeoError(f"{spec.base} has no vision encoder of its own; name one in encoders.")
    backbones = [
        _backbone(encoder.source, base if own else config_of(spec.pinned(encoder.source)))
        for encoder, own in zip(spec.encoders, uses_base, strict=True)
    ]
    tile_size = spec.encoders[0].image_size or side(backbones[0].image_size)
    grid = spec.token_grid or TILE_SIDE
    if family.sees:
        own = family.backbone(base)
        tile_size = side(own["image_size"]) if any(uses_base) else tile_size
        own_grid = side(own["image_size"]) // side(own["patch_size"]) // family.unshuffle(base)
        grid = spec.token_grid or own_grid
        if any(uses_base) and grid != own_grid:
            raise DriveLeoError(f"The projector of {spec.base} needs token_grid={own_grid}; leave it unset.")
    encoders = [
        _encoder(encoder, backbone, tile_size, None if spec.architecture == "rose" else grid, family)
        for encoder, backbone in zip(spec.encoders, backbones, strict=True)
    ]
    pixel_range = family.pixel_range(base)
    config = DriveLeoConfig(
        architecture=spec.architecture,
        family=family.name,
        language=language,
        encoders=[asdict(encoder) for encoder in encoders],
        tile_size=tile_size,
        token_grid=grid,
        merge=spec.merge,
        fusion=spec.fusion,
        motion_encoder=_motion_encoder(backbones) if spec.motion else None,
        rose=spec.rose.model_dump() if spec.architecture == "rose" else None,
        pixel_range=pixel_range and list(pixel_range),
    )
    check_settings(spec, config)
    return config


def check_settings(spec: ModelSpec, config: DriveLeoConfig) -> None:
    """Refuse what the base cannot do. Some of these settings can change after a model is saved."""
    family = BY_NAME[config.family]
    if objection := family.objection(spec):
        raise DriveLeoError(f"{spec.base} is a {family.title}, and {objection}.")
    if spec.context > (positions := (config.language or {})["max_position_embeddings"]):
        raise DriveLeoError(
            f"context={spec.context} is beyond the {positions} positions of {spec.base}; lower it."
        )


def _motion_encoder(backbones: list[Any]) -> int:
    kinds = [backbone.model_type for backbone in backbones]
    if MATCHED_ENCODER not in kinds:
        raise DriveLeoError("motion matches the patches of a DINOv2; add facebook/dinov2-small to encoders.")
    if kinds[0] not in ENCODERS:
        raise DriveLeoError("motion needs square tiles, and this base keeps a frame's shape; choose another.")
    return kinds.index(MATCHED_ENCODER)


def _language(source: str, base: Any, family: Family) -> dict[str, Any]:
    config = base.text_config if family.sees else base
    only_run = f"To only run it, use --model hf:{source}."
    if config.model_type not in family.language_models:
        experts = any("num" in key and "experts" in key for key in base.get_text_config().to_dict())
        raise DriveLeoError(
            f"{source} is built on {config.model_type}{', a mixture of experts' * experts}; "
            f"a base must be {known_bases()}. {only_run}"
        )
    if getattr(base, "quantization_config", None):
        raise DriveLeoError(f"{source} is quantised; choose its original as the base. {only_run}")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()) or config.attention_dropout:
        raise DriveLeoError(f"{source} uses sliding windows or attention dropout; choose another base.")
    return from_transformers(config)


def _backbone(source: str, config: Any) -> Any:
    family = family_of(config)
    vision = getattr(config, "vision_config", config)
    backbone = family.backbone(config) if family.sees else from_transformers(vision)
    if backbone["model_type"] not in ENCODERS and not (family.own_encoder and source == BASE_ENCODER):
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
    spec: EncoderSpec, backbone: Any, tile_size: int, grid: int | None, family: Family
) -> EncoderConfig:
    """`grid` is the side of the square of tokens that it must give, or None to keep every patch."""
    kind = family.encoder_kind(backbone.model_type)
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
    projector = family.projector_kind if spec.source == BASE_ENCODER else "mlp"
    return EncoderConfig(from_transformers(backbone), size, size // stride // grid if grid else 1, projector)
