"""From `--model` to a Predictor."""

from collections.abc import Mapping
from typing import Any

import torch

from drive_leo.checkpoints.devices import choose_device, warn_if_emulated
from drive_leo.checkpoints.loading import DEFAULT_MODEL, load_model, resolve_model
from drive_leo.files import StrPath
from drive_leo.inference.interface import Predictor
from drive_leo.inference.predictor import ScenePredictor
from drive_leo.progress import notify
from drive_leo.spec import Settings, validated


def load_predictor(
    model: StrPath = DEFAULT_MODEL,
    *,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
    warn_untrained: bool = True,
    dtype: str = "auto",
    cache_megabytes: float | None = None,
) -> Predictor:
    """`model` is a preset, a YAML file, a run's folder or `hf:NAME`; `settings` overrides its own."""
    name = str(model)
    if name.startswith("hf:"):
        from drive_leo.inference.hf import load_hf_predictor

        return load_hf_predictor(name.removeprefix("hf:"), device, validated(Settings, settings or {}, name))
    where, precision = choose_device(device, dtype)
    warn_if_emulated(where, precision)
    # Folding an adapter into bf16 weights would round much of it away.
    loaded = load_model(resolve_model(name, settings), precision, fold=precision == torch.float32)
    loaded.model.to(where)
    if loaded.untrained and warn_untrained:
        verb = "is" if len(loaded.untrained) == 1 else "are"
        notify(
            f"note: {name} is freshly assembled, and its {' and '.join(loaded.untrained)} {verb} untrained; "
            "fine-tune it with `drive-leo train`."
        )
    return ScenePredictor(loaded, name)
