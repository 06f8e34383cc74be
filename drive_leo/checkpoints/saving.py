"""Saving a model with its processor, whole or as an adapter."""

import os
from pathlib import Path

import torch
from safetensors.torch import save_file

from drive_leo.checkpoints.assembly import weights_fingerprint
from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.checkpoints.lora import carries_adapter
from drive_leo.checkpoints.manifest import ADAPTER_NAME, MANIFEST_NAME, Manifest
from drive_leo.checkpoints.sources import Weights
from drive_leo.spec import BASE_ENCODER, ModelSpec
from drive_leo.storage.files import StrPath, write_json


def _is_adapter(loaded: LoadedModel) -> bool:
    """A carried adapter has no place among whole weights, so its run is named as the origin."""
    return loaded.lora is not None or carries_adapter(loaded.model)


def names_to_save(loaded: LoadedModel) -> list[str]:
    """Every parameter or, for an adapter, what is trained and the whole bridge, trained or not."""
    whole = not _is_adapter(loaded)
    return [
        name
        for name, parameter in loaded.model.named_parameters()
        if whole or parameter.requires_grad or name.startswith("bridge.")
    ]


def save_model(loaded: LoadedModel, folder: StrPath, weights: Weights | None = None) -> None:
    """Write a folder that `--model` takes. `weights` stands in for parameters that are sharded."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if weights is None:
        weights = {name: loaded.model.get_parameter(name).detach() for name in names_to_save(loaded)}
    if not _is_adapter(loaded):
        loaded.model.save_pretrained(folder, state_dict=dict(weights), save_original_format=False)
    else:
        loaded.model.config.save_pretrained(folder)
        # Copies, because an optimizer may hold parameters as views of one buffer.
        save_file(
            {name: value.to("cpu", copy=True) for name, value in weights.items()}, folder / ADAPTER_NAME
        )
    loaded.processor.chat.tokenizer.save_pretrained(folder)
    manifest = Manifest(
        spec=_portable(loaded.processor.spec),
        weights=weights_fingerprint(weights, torch.float32),
        untrained=loaded.untrained,
        lora=loaded.lora,
        origin=loaded.origin if _is_adapter(loaded) else None,
        faults=loaded.faults,
    )
    write_json(folder / MANIFEST_NAME, manifest.model_dump(mode="json"))


def _portable(spec: ModelSpec) -> ModelSpec:
    """The spec as it must read from any working folder, and without this machine's cache."""

    def anchored(source: str) -> str:
        return os.path.abspath(source) if source != BASE_ENCODER and os.path.isdir(source) else source

    encoders = tuple(each.model_copy(update={"source": anchored(each.source)}) for each in spec.encoders)
    return spec.model_copy(update={"base": anchored(spec.base), "encoders": encoders, "feature_cache": None})
