"""From `--model` to an Engine."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Literal

from drive_leo.checkpoints.exclusive import _building_alone
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine, capped
from drive_leo.progress import notify
from drive_leo.spec import DEFAULT_MODEL, Settings, validated
from drive_leo.storage.files import StrPath


def engine_kind(model: StrPath) -> Literal["ours", "hf", "openai"]:
    """Which engine a name would load. Only ours can be trained, or keep a feature cache."""
    name = str(model)
    return "hf" if name.startswith("hf:") else "openai" if name.startswith("openai:") else "ours"


@_building_alone()
def load_engine(
    model: StrPath = DEFAULT_MODEL,
    *,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
    warn_untrained: bool = True,
    dtype: str = "auto",
    cache_megabytes: float | None = None,
) -> Engine:
    """`model` is a preset, a YAML file, a run, `hf:NAME` or `openai:NAME`; `settings` overrides its own.

    `cache_megabytes` bounds the frames, scenes and conversations that are kept in memory.
    """
    name, given = str(model), dict(settings or {})
    kind, inner = engine_kind(name), name.partition(":")[2]
    if "extra_body" in given and kind != "openai":
        raise DriveLeoError(f"--extra-body is for an openai: model; leave it out for {name}.")
    if kind == "ours":
        engine = _load_our_own(name, device, capped(given), warn_untrained, dtype, cache_megabytes)
    elif "base" in given:
        raise DriveLeoError(f"--base says where a LoRA run's base is; leave it out for {name}.")
    elif kind == "hf":
        from drive_leo.inference.hf import load_hf_engine

        engine = load_hf_engine(inner, device, validated(Settings, capped(given), name), dtype)
    elif dtype.lower() != "auto":
        raise DriveLeoError(f"The server of {name} chooses its precision; leave --dtype out.")
    else:
        from drive_leo.inference.openai import load_openai_engine

        engine = load_openai_engine(inner, given)
    engine.seed = engine.settings.seed if "seed" in given else None
    return engine


def _load_our_own(
    name: str,
    device: str,
    settings: Mapping[str, Any],
    announce: bool,
    dtype: str,
    cache_megabytes: float | None,
) -> Engine:
    import torch

    from drive_leo.checkpoints.devices import choose_device, has_bf16, warn_if_emulated
    from drive_leo.checkpoints.loading import load_model, resolve_model
    from drive_leo.checkpoints.lora import round_once
    from drive_leo.checkpoints.sources import read_for_packing
    from drive_leo.inference.fixed_steps import cuda_graph
    from drive_leo.inference.scene_engine import SceneEngine
    from drive_leo.model.cpu_linear import can_pack_bf16
    from drive_leo.model.feature_cache import FeatureCache
    from drive_leo.model.packing import can_pack_fp16, free_rows, pack_linears

    where, precision = choose_device(device, dtype)
    quick_bf16 = where.type == "cpu" and has_bf16(where) and can_pack_bf16()
    packing = quick_bf16 if precision == torch.bfloat16 else where.type == "cpu" and can_pack_fp16()
    source = resolve_model(name, settings)
    with read_for_packing() if packing else nullcontext():
        loaded = load_model(source, precision, carry=True)
    if settings.get("think") and not (source.manifest and source.manifest.spec.think):
        loaded.processor.check_can_think()
    model = loaded.model.to(where)
    if packing:
        if isinstance(model.feature_cache, FeatureCache):
            for encoder in model.encoders:
                model.feature_cache.folder_of(encoder)
        pack_linears(model, precision)
    if precision == torch.bfloat16:
        round_once(model)
    if announce:
        warn_if_emulated(where, precision)
        if quick_bf16 and dtype.lower() == "auto":
            notify("note: --dtype bf16 would be faster on this processor, though it changes some answers.")
        if loaded.untrained:
            verb = "is" if len(loaded.untrained) == 1 else "are"
            notify(
                f"note: {name} is freshly assembled, and its {' and '.join(loaded.untrained)} {verb} "
                "untrained; fine-tune it with `drive-leo train`."
            )
    graphs = where.type == "cuda" and os.environ.get("DRIVE_LEO_CUDA_GRAPHS") == "1"
    return SceneEngine(
        loaded,
        name,
        cache_megabytes=cache_megabytes,
        capture=cuda_graph if graphs else None,
        free_rows=free_rows(model.language_model),
    )
