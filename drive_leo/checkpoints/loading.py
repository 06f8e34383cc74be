"""Loading a model with its processor, from a preset, a YAML file or a run's folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.utils import logging

from drive_leo.checkpoints.assembly import ARCHITECTURES, assemble, weights_fingerprint
from drive_leo.checkpoints.blueprint import build_config
from drive_leo.checkpoints.lora import LoraSpec, add_adapter, fold_adapter
from drive_leo.checkpoints.manifest import Manifest, Origin, read_manifest
from drive_leo.checkpoints.sources import read_model, read_tokenizer, reading
from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath
from drive_leo.model.base import SceneModel
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.feature_cache import FeatureCache
from drive_leo.presets import read_settings, shipped_names, with_overrides
from drive_leo.prompts.chat import ChatFormat
from drive_leo.prompts.processor import Processor
from drive_leo.spec import ModelSpec, Settings, validated

DEFAULT_MODEL = "leo-small"
_FREE_OF_WEIGHTS = {*Settings.model_fields, "tiling", "grid", "overlap", "frame_labels", "context"}


@dataclass(frozen=True)
class ModelSource:
    """A resolved `--model`. `folder` and `manifest` are set where it is a saved model."""

    spec: ModelSpec
    folder: Path | None = None
    manifest: Manifest | None = None

    def config(self) -> DriveLeoConfig:
        if self.folder is None:
            return build_config(self.spec)
        with reading(str(self.folder)):
            config: DriveLeoConfig = DriveLeoConfig.from_pretrained(self.folder)
        return config

    def processor(self, config: DriveLeoConfig) -> Processor:
        tokenizer = (
            read_tokenizer(str(self.folder), config) if self.folder else read_tokenizer(self.spec.base)
        )
        return Processor(self.spec, config.layout(), ChatFormat(tokenizer))


@dataclass
class LoadedModel:
    """`weights` is a fingerprint; `origin` says how a later adapter can find these weights again."""

    model: SceneModel
    processor: Processor
    weights: str
    origin: Origin
    untrained: tuple[str, ...]
    lora: LoraSpec | None = None


def resolve_model(model: StrPath, settings: Mapping[str, Any] | None = None) -> ModelSource:
    """Read what a model is, with overrides, and touch neither the hub nor any weights."""
    name = str(model)
    if name.startswith("hf:"):
        raise DriveLeoError(f"{name} can only be asked questions; for this, give a preset, YAML file or run.")
    folder = Path(name).expanduser()
    manifest = read_manifest(folder) if name not in shipped_names("models") and folder.is_dir() else None
    stored = manifest.spec if manifest else validated(ModelSpec, read_settings(name, "models"), name)
    spec = validated(ModelSpec, with_overrides(stored.model_dump(mode="json"), settings or {}), name)
    if manifest is None:
        return ModelSource(spec)
    for key in ModelSpec.model_fields:
        if key not in _FREE_OF_WEIGHTS and getattr(spec, key) != getattr(stored, key):
            raise DriveLeoError(
                f"{key} is fixed by the weights in {name}; to change it, start from a preset."
            )
    return ModelSource(spec, folder.resolve(), manifest)


def load_processor(model: StrPath = DEFAULT_MODEL, settings: Mapping[str, Any] | None = None) -> Processor:
    source = resolve_model(model, settings)
    return source.processor(source.config())


def load_model(source: ModelSource, dtype: torch.dtype = torch.float32, *, fold: bool = True) -> LoadedModel:
    """On the CPU, frozen and in evaluation mode. With `fold`, an adapter is added into the weights."""
    logging.disable_progress_bar()
    config = source.config()
    processor = source.processor(config)
    if source.folder is None or source.manifest is None:
        model, untrained = assemble(source.spec, config, dtype)
        everything = weights_fingerprint(model.state_dict())
        loaded = LoadedModel(model, processor, everything, _pretrained_origin(model), tuple(untrained))
    else:
        manifest = source.manifest
        if manifest.lora is None:
            model = read_model(ARCHITECTURES[config.architecture], str(source.folder), dtype)
        else:
            model = _load_origin(source.folder, manifest, config, dtype)
            add_adapter(model.requires_grad_(False), manifest.lora)
            load_trained_weights(model, source.folder)
            if fold:
                fold_adapter(model)
        origin = Origin(folder=str(source.folder), weights=manifest.weights)
        lora = None if fold else manifest.lora
        loaded = LoadedModel(model, processor, manifest.weights, origin, manifest.untrained, lora)
    model.requires_grad_(False).eval()
    if source.spec.feature_cache:
        model.feature_cache = FeatureCache(source.spec.feature_cache)
    return loaded


def _pretrained_origin(model: SceneModel) -> Origin:
    pretrained = {name: value for name, value in model.state_dict().items() if not name.startswith("bridge.")}
    return Origin(weights=weights_fingerprint(pretrained))


def _load_origin(folder: Path, manifest: Manifest, config: DriveLeoConfig, dtype: torch.dtype) -> SceneModel:
    wanted = manifest.origin
    if wanted and wanted.folder:
        if not Path(wanted.folder).is_dir():
            raise DriveLeoError(
                f"{folder} is an adapter for {wanted.folder}, which is gone; put it back, or correct "
                "origin.folder in its drive_leo.json."
            )
        base = load_model(resolve_model(wanted.folder), dtype)
        model, found = base.model, base.origin
    else:
        model, _ = assemble(manifest.spec, config, dtype)
        found = _pretrained_origin(model)
    if wanted is None or found.weights != wanted.weights:
        raise DriveLeoError(
            f"{folder} was trained on other weights than {found.folder or manifest.spec.base} and its "
            "encoders now hold; restore the ones it was trained on."
        )
    return model


def load_trained_weights(model: SceneModel, folder: Path) -> None:
    """Copy a folder's weights into a model. They must cover its bridge and all that is being trained."""
    current = model.state_dict()
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    needed = trained | {name for name in current if name.startswith("bridge.")}
    for path in folder.glob("*.safetensors"):
        with reading(str(path)):
            stored = load_file(path)
        for name, value in stored.items():
            if name not in current or current[name].shape != value.shape:
                raise DriveLeoError(f"{path} holds {name}, which does not fit its model; restore the file.")
            current[name].copy_(value)
        needed -= stored.keys()
    if needed:
        raise DriveLeoError(f"{folder} lacks the weights {min(needed)}; restore its .safetensors files.")
