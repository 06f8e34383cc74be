"""Loading a model with its processor, from a preset, a YAML file or a run's folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from drive_leo.checkpoints.assembly import ARCHITECTURES, assemble, reread_encoders, weights_fingerprint
from drive_leo.checkpoints.blueprint import build_config, check_settings
from drive_leo.checkpoints.exclusive import _building_alone
from drive_leo.checkpoints.faults import FAULTS
from drive_leo.checkpoints.lora import LoraSpec, add_adapter, carry_adapter, fold_adapter
from drive_leo.checkpoints.manifest import MANIFEST_NAME, Manifest, Origin, read_manifest
from drive_leo.checkpoints.sources import (
    located,
    read_model,
    read_tokenizer,
    reading,
    refuse_if_gated,
    with_revisions,
)
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.families import BY_NAME, processor_for
from drive_leo.model.base import SceneModel
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.feature_cache import FeatureCache
from drive_leo.presets import read_settings, shipped_names, with_overrides
from drive_leo.progress import notify
from drive_leo.prompts.chat import ChatFormat
from drive_leo.prompts.processor import Processor
from drive_leo.spec import DEFAULT_MODEL, ModelSpec, Settings, validated
from drive_leo.storage.files import StrPath

_FREE_OF_WEIGHTS = {*Settings.model_fields, "tiling", "grid", "overlap", "frame_labels", "video", "context"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")


@dataclass(frozen=True)
class ModelSource:
    """A resolved `--model`. `folder` and `manifest` are set for a saved model, and `hub_name` if fetched.

    `earlier_run` is where the run that an adapter sits on now is, if it has moved.
    """

    spec: ModelSpec
    folder: Path | None = None
    manifest: Manifest | None = None
    hub_name: str | None = None
    earlier_run: str | None = None

    def config(self) -> DriveLeoConfig:
        if self.folder is None:
            return build_config(self.spec)
        with reading(str(self.folder)):
            config: DriveLeoConfig = DriveLeoConfig.from_pretrained(self.folder)
        check_settings(self.spec, config)
        return config

    def processor(self, config: DriveLeoConfig) -> Processor:
        base = self.spec.pinned(self.spec.base)
        tokenizer = read_tokenizer(str(self.folder or base), config if self.folder else None)
        apart = bool(self.manifest and "prompt" in self.manifest.faults)
        chat = ChatFormat(tokenizer, start_token=BY_NAME[config.family].sees, pieces_apart=apart)
        if self.spec.think and not chat.can_think:
            chat.teach_to_think()
        return processor_for(self.spec, config, chat)


@dataclass
class LoadedModel:
    """`weights` is a fingerprint; `origin` says how a later adapter can find these weights again.

    `faults` has a key of FAULTS for each fault of an earlier release that the weights were trained with.
    """

    model: SceneModel
    processor: Processor
    weights: str
    origin: Origin
    untrained: tuple[str, ...]
    lora: LoraSpec | None = None
    faults: tuple[str, ...] = ()


def _on_the_hub(name: str) -> bool:
    path = Path(name)
    return (
        bool(_HUB_NAME.fullmatch(name)) and path.suffix not in (".yaml", ".yml") and not path.parent.exists()
    )


def _fetch_run(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    repository, revision = located(name)
    try:
        hf_hub_download(repository, MANIFEST_NAME, revision=revision)
        # What only resuming needs is several times the model's size.
        return Path(snapshot_download(repository, revision=revision, ignore_patterns=["*/*", "*.pt"]))
    except errors.RemoteEntryNotFoundError:
        raise DriveLeoError(
            f"{name} on the Hugging Face hub is not a drive-leo run; to ask it questions give hf:{name}, "
            "and to fine-tune it name it as `base` in a model file."
        ) from None
    except (OSError, ValueError) as error:
        refuse_if_gated(name, error)
        raise DriveLeoError(
            f"{name!r} is not a YAML file, a folder or a preset, and could not be fetched from the "
            f"Hugging Face hub ({first_line(error)[:100]}); check the name."
        ) from None


def resolve_model(model: StrPath, settings: Mapping[str, Any] | None = None) -> ModelSource:
    """Read what a model is, with overrides. No weights are read, though a run on the hub is fetched."""
    name = str(model)
    if name.startswith(("hf:", "openai:")):
        raise DriveLeoError(f"{name} can only be asked questions; for this, give a preset, YAML file or run.")
    hub_name = name if _on_the_hub(name) else None
    folder = _fetch_run(name) if hub_name else Path(name).expanduser()
    manifest = read_manifest(folder) if name not in shipped_names("models") and folder.is_dir() else None
    stored = manifest.spec if manifest else validated(ModelSpec, read_settings(name, "models"), name)
    spec = validated(ModelSpec, with_overrides(stored.model_dump(mode="json"), settings or {}), name)
    if manifest is None:
        return ModelSource(spec)
    # An adapter's base may have moved. Its weights are checked when they are loaded.
    free = _FREE_OF_WEIGHTS | ({"base", "revisions"} if manifest.origin else set())
    for key in ModelSpec.model_fields:
        if key not in free and getattr(spec, key) != getattr(stored, key):
            raise DriveLeoError(
                f"{key} is fixed by the weights in {name}; to change it, start from a preset."
            )
    if spec.base != stored.base and Path(spec.base, MANIFEST_NAME).is_file():
        on_its_base = spec.model_copy(update={"base": stored.base})
        return ModelSource(on_its_base, folder.resolve(), manifest, hub_name, spec.base)
    return ModelSource(spec, folder.resolve(), manifest, hub_name)


def load_processor(model: StrPath = DEFAULT_MODEL, settings: Mapping[str, Any] | None = None) -> Processor:
    source = resolve_model(model, settings)
    return source.processor(source.config())


@_building_alone()
def load_model(
    source: ModelSource, dtype: torch.dtype = torch.float32, *, fold: bool = True, carry: bool = False
) -> LoadedModel:
    """On the CPU, frozen and in evaluation mode. With `fold`, an adapter is added into the weights.

    Those weights are then fp32, whatever `dtype` is. With `carry`, 16-bit weights keep it beside them.
    """
    loaded = _load(source, dtype, fold, carry)
    if loaded.faults:
        faults = ", and ".join(FAULTS[key] for key in loaded.faults)
        notify(
            f"note: {source.hub_name or source.folder} was trained with a fault of an earlier release: "
            f"{faults}. It answers as it did; train it again from its preset."
        )
    if source.spec.feature_cache:
        loaded.model.feature_cache = FeatureCache(source.spec.feature_cache)
    return loaded


def _load(source: ModelSource, dtype: torch.dtype, fold: bool, carry: bool) -> LoadedModel:
    if source.manifest is None:
        source = replace(source, spec=with_revisions(source.spec))
    config, manifest = source.config(), source.manifest
    processor = source.processor(config)
    if source.folder is None or manifest is None:
        model, untrained = assemble(source.spec, config, dtype)
        everything = weights_fingerprint(model.state_dict())
        model.requires_grad_(False).eval()
        return LoadedModel(model, processor, everything, _pretrained_origin(model), tuple(untrained))
    if manifest.origin is None:
        kind, family = ARCHITECTURES[config.architecture], BY_NAME[config.family]
        model = read_model(kind, str(source.folder), dtype, networks=family)
    else:
        model = _load_origin(source, manifest, config, dtype)
        model.requires_grad_(False)
        if manifest.lora:
            add_adapter(model, manifest.lora)
        load_trained_weights(model, source.folder, widen=dtype == torch.float32)
        if fold:
            narrow = any(weight.element_size() == 2 for weight in model.language_model.parameters())
            (carry_adapter if carry and narrow else fold_adapter)(model)
    model.requires_grad_(False).eval()
    # The hub's cache names a run's folder for its commit.
    place = f"{located(source.hub_name)[0]}@{source.folder.name}" if source.hub_name else str(source.folder)
    origin = Origin(folder=place, weights=manifest.weights)
    lora = None if fold else manifest.lora
    return LoadedModel(model, processor, manifest.weights, origin, manifest.untrained, lora, manifest.faults)


def _pretrained_origin(model: SceneModel) -> Origin:
    pretrained = {name: value for name, value in model.state_dict().items() if not name.startswith("bridge.")}
    return Origin(weights=weights_fingerprint(pretrained))


def _load_origin(
    source: ModelSource, manifest: Manifest, config: DriveLeoConfig, dtype: torch.dtype
) -> SceneModel:
    wanted, base = manifest.origin, source.spec.base
    moved = base != manifest.spec.base
    if wanted and wanted.folder:
        earlier = source.earlier_run or wanted.folder
        if not Path(earlier).is_dir() and not _on_the_hub(earlier):
            raise DriveLeoError(
                f"{source.folder} is an adapter for {earlier}, which is gone; put it back, or say where "
                "it is now with --base FOLDER."
            )
        loaded = _load(resolve_model(earlier, {"base": base} if moved else {}), dtype, True, True)
        model, found = loaded.model, loaded.origin
    else:
        if source.earlier_run:
            raise DriveLeoError(
                f"{source.folder} is an adapter for {base}, and {source.earlier_run} is a run; give that "
                "model's own folder with --base."
            )
        if Path(base).is_absolute() and not Path(base).is_dir():
            raise DriveLeoError(
                f"{source.folder} is an adapter for {base}, which is not on this machine; say where that "
                "model is with --base FOLDER."
            )
        model, _ = assemble(source.spec, config, dtype, as_stored=True)
        if wanted != _pretrained_origin(model):
            # Resized position tables depend on the precision they were read in, and the run's may differ.
            reread_encoders(model, source.spec, torch.bfloat16 if dtype == torch.float32 else torch.float32)
        found = _pretrained_origin(model)
    if wanted is None or found.weights != wanted.weights:
        raise DriveLeoError(
            f"{source.folder} was trained on other weights than {found.folder or base} and its "
            "encoders now hold; restore the ones it was trained on, or give the revision that it had with "
            "--base NAME@COMMIT."
        )
    return model


def load_trained_weights(model: SceneModel, folder: Path, *, widen: bool = False) -> None:
    """Copy a folder's weights into a model. They must cover its bridge and all that is being trained.

    With `widen` they are held in fp32, even where the weights that they replace were left in 16 bits.
    """
    current = model.state_dict(keep_vars=True)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    needed = trained | {name for name in current if name.startswith("bridge.")}
    for path in folder.glob("*.safetensors"):
        with reading(str(path)):
            stored = load_file(path)
        for name, value in stored.items():
            if name not in current or current[name].shape != value.shape:
                raise DriveLeoError(f"{path} holds {name}, which does not fit its model; restore the file.")
            if widen and value.is_floating_point():
                current[name].data = current[name].data.float()
            current[name].detach().copy_(value)
        needed -= stored.keys()
    if needed:
        raise DriveLeoError(f"{folder} lacks the weights {min(needed)}; restore its .safetensors files.")
