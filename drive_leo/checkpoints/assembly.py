"""Putting a new model together from pretrained parts and seeded new ones."""

import hashlib

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from drive_leo.checkpoints.exclusive import _building_alone
from drive_leo.checkpoints.sources import Weights, read_base, read_encoder
from drive_leo.families import BY_NAME
from drive_leo.model.base import SceneModel
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.leo import Leo
from drive_leo.model.rose import Rose
from drive_leo.spec import BASE_ENCODER, ModelSpec

ARCHITECTURES: dict[str, type[SceneModel]] = {"leo": Leo, "rose": Rose}
_ORDINALS = ("first", "second", "third")


def new_model(config: DriveLeoConfig, dtype: torch.dtype = torch.float32) -> SceneModel:
    """With random weights."""
    kind, family = ARCHITECTURES[config.architecture], BY_NAME[config.family]
    model: SceneModel = kind._from_config(config, networks=family, dtype=dtype)
    return model


@_building_alone()
def skeleton(config: DriveLeoConfig) -> SceneModel:
    """The model on the meta device: its shapes, and no memory."""
    with torch.device("meta"):
        return ARCHITECTURES[config.architecture](config, BY_NAME[config.family])


@_building_alone()
def assemble(
    spec: ModelSpec, config: DriveLeoConfig, dtype: torch.dtype, *, as_stored: bool = False
) -> tuple[SceneModel, list[str]]:
    """The model, on the CPU, and the names of its parts that are untrained.

    Only the weights tell whether the output layer is tied. With `as_stored`, the config's word stands.
    """
    base = read_base(spec.pinned(spec.base), dtype)
    if not as_stored:
        config.language = {**(config.language or {}), "tie_word_embeddings": base.tied}
    with torch.random.fork_rng(devices=[]):
        with init_empty_weights():
            model = ARCHITECTURES[config.architecture](config, BY_NAME[config.family])
        torch.default_generator.manual_seed(spec.seed)
        _initialise(model.bridge.to_empty(device="cpu"))
    model.bridge.to(dtype)

    model.language_model.load_state_dict(base.language, assign=True)
    model.language_model.tie_weights()
    pretrained = []
    for index, (source, encoder) in enumerate(zip(spec.encoders, model.encoders, strict=True)):
        own = source.source == BASE_ENCODER
        weights = base.encoder if own else read_encoder(spec.pinned(source.source), encoder.settings, dtype)
        encoder.backbone.load_state_dict(weights, assign=True)
        if own and isinstance(model, Leo) and (projector := model.bridge.projector_for(index)) is not None:
            projector.load_state_dict(base.projector)
            pretrained.append(projector)
    return model, _untrained_parts(model, pretrained)


def reread_encoders(model: SceneModel, spec: ModelSpec, dtype: torch.dtype) -> None:
    """Give the encoders that are not the base's own the values that they have when read in `dtype`."""
    for source, encoder in zip(spec.encoders, model.encoders, strict=True):
        if source.source != BASE_ENCODER:
            encoder.backbone.load_state_dict(
                read_encoder(spec.pinned(source.source), encoder.settings, dtype)
            )


def _initialise(module: nn.Module) -> None:
    # Children first, so that a module can overrule their defaults.
    for child in module.children():
        _initialise(child)
    if reset := getattr(module, "reset_parameters", None):
        reset()


def _untrained_parts(model: SceneModel, pretrained: list[nn.Module]) -> list[str]:
    if not isinstance(model, Leo):
        return [model.bridge_name]
    projectors = model.bridge.projectors
    ordinals = [*_ORDINALS, *(f"{number}th" for number in range(len(_ORDINALS) + 1, len(projectors) + 1))]
    parts = [
        f"{ordinal} projector" if len(projectors) > 1 else "projector"
        for ordinal, projector in zip(ordinals, projectors, strict=False)
        if projector not in pretrained
    ]
    if any(True for _ in model.bridge.merge.parameters()):
        parts.append("merge")
    if model.config.motion_encoder is not None:
        parts.append("projection of motion")
    if len(projectors) < len(model.encoders) and projectors[0] in pretrained:
        parts.append("projection of the second encoder")
    return parts


def weights_fingerprint(weights: Weights, precision: torch.dtype = torch.bfloat16) -> str:
    """Tells sets of weights apart by a sample of each tensor, so that it is instant at any size.

    In bf16 it is the same whichever precision the weights were loaded in.
    """
    digest = hashlib.sha256()
    for name in sorted(weights):
        flat: Tensor = weights[name].detach().reshape(-1)
        sample = flat[:: len(flat) // 257 + 1].to("cpu", precision).float()
        digest.update(sample.numpy().tobytes())
    return digest.hexdigest()[:16]
