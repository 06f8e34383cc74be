"""`drive_leo.json`: what a model's folder holds. It is written last, so it also marks the folder whole."""

from pathlib import Path

from drive_leo.checkpoints.faults import found_faults
from drive_leo.checkpoints.lora import LoraSpec
from drive_leo.errors import DriveLeoError
from drive_leo.spec import ModelSpec, Strict, validated
from drive_leo.storage.files import check_version, read_json

MANIFEST_NAME = "drive_leo.json"
ADAPTER_NAME = "adapter.safetensors"
MODEL_FORMAT_VERSION = 2


class Origin(Strict):
    """What an adapter sits on: another run's `folder`, or else the spec's sources, assembled again."""

    folder: str | None = None
    weights: str


class Manifest(Strict):
    """With an `origin`, the folder holds only what is not the origin's: any adapter, and the other parts.

    `faults` names those of `faults.FAULTS` that it was trained with.
    """

    version: int = MODEL_FORMAT_VERSION
    spec: ModelSpec
    weights: str
    untrained: tuple[str, ...] = ()
    lora: LoraSpec | None = None
    origin: Origin | None = None
    faults: tuple[str, ...] = ()


def read_manifest(folder: Path) -> Manifest:
    """In today's form, whichever release wrote it."""
    path = folder / MANIFEST_NAME
    if not path.is_file():
        advice = f"give a run's folder, or use hf:{folder} for one of transformers' models"
        if steps := [found for found in folder.glob("checkpoint-*") if found.is_dir()]:
            newest = max(steps, key=lambda found: (len(found.name), found.name))
            advice = f"its run has not finished, so resume it or give {newest}"
        raise DriveLeoError(f"{folder} has no {MANIFEST_NAME}; {advice}.")
    values = read_json(path)
    check_version(values.get("version") if isinstance(values, dict) else None, MODEL_FORMAT_VERSION, path)
    manifest = validated(Manifest, values, str(path))
    if "faults" not in values:
        manifest = manifest.model_copy(update={"faults": found_faults(folder, manifest.spec.base)})
    return manifest
