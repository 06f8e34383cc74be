"""Writing a run in another form: folded into one checkpoint, as its base's own, or as a PEFT adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, GenerationConfig

from drive_leo.arguments import typed_call
from drive_leo.checkpoints.exclusive import _building_alone
from drive_leo.checkpoints.export_settings import copy_processor, name_dtype, write_decoding
from drive_leo.checkpoints.faults import FAULTS
from drive_leo.checkpoints.loading import ModelSource, load_model, resolve_model
from drive_leo.checkpoints.manifest import ADAPTER_NAME
from drive_leo.checkpoints.model_card import model_card
from drive_leo.checkpoints.saving import save_model
from drive_leo.checkpoints.sources import (
    Weights,
    located,
    quiet_loading,
    read_config,
    read_model,
    reading,
    wrapper_of,
)
from drive_leo.errors import DriveLeoError
from drive_leo.families import BY_NAME, family_of
from drive_leo.families.family import Family
from drive_leo.progress import notify
from drive_leo.spec import BASE_ENCODER
from drive_leo.storage.files import StrPath, write_text
from drive_leo.storage.outputs import claim_file

_FORMATS = ("transformers", "peft")


@contextmanager
def _claimed(
    source: ModelSource, out: StrPath | None, suffix: str, overwrite: bool
) -> Iterator[tuple[Path, Path]]:
    """The folder, and where to fill it. By default it is beside the run, or here for one from the hub."""
    run = source.hub_name.partition("/")[2] if source.hub_name else source.folder
    folder = Path(out or f"{run}-{suffix}").expanduser().absolute()
    held = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    # A whole folder is replaced, so not even --overwrite takes one that a slip may have named.
    if folder.is_file() or "run.json" in held or (held and not held & {"config.json", "adapter_config.json"}):
        raise DriveLeoError(f"{folder} is not empty, and is no export; give a new folder with --out.")
    inputs = [str(source.hub_name or source.folder), source.spec.base]
    with claim_file(folder, f"merge ({suffix})", inputs=inputs, overwrite=overwrite) as staging:
        staging.mkdir()
        yield folder, staging


@typed_call
def merge(
    run: StrPath,
    out: StrPath | None = None,
    *,
    bf16: bool = False,
    base: StrPath | None = None,
    overwrite: bool = False,
) -> Path:
    """Fold a LoRA run into a plain checkpoint that needs nothing else; by default in `RUN-merged`."""
    manifest = resolve_model(run).manifest
    if manifest is None or not (manifest.lora or manifest.origin):
        raise DriveLeoError(f"{run} has no adapter to fold in; give the folder of a LoRA run.")
    source = resolve_model(run, {"base": str(base)} if base else {})
    with _claimed(source, out, "merged", overwrite) as (folder, staging):
        loaded = load_model(source)
        if bf16:
            loaded.model.to(torch.bfloat16)
        save_model(loaded, staging)
    return folder


@typed_call
def export(
    run: StrPath,
    out: StrPath | None = None,
    format: str = "transformers",
    *,
    bf16: bool = False,
    base: StrPath | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a one-encoder run so that it loads with none of our code; by default in `RUN-FORMAT`.

    `format` is `transformers` or `peft`. `base` is where the run's base now is, if it has moved.
    """
    format = format.lower()
    if format not in _FORMATS:
        raise DriveLeoError(f"{format!r} is not a format; choose {' or '.join(_FORMATS)}.")
    source = resolve_model(run)
    _refuse_what_has_no_class(source, run)
    published = source.spec.pinned(source.spec.base)
    if base and source.manifest and (source.manifest.lora or source.manifest.origin):
        source = resolve_model(run, {"base": str(base)})
        published = source.spec.pinned(source.spec.base)
    elif base:
        published = str(base)  # A whole model needs only its base's small files.
    if Path(published).is_absolute() and not Path(published).is_dir():
        raise DriveLeoError(
            f"{run} was made from {published}, which is not on this machine; say where that model is with "
            "--base FOLDER."
        )
    config, theirs = source.config(), read_config(published)
    family, processor = BY_NAME[config.family], source.processor(config)
    if family_of(theirs) is not family:
        raise DriveLeoError(
            f"{run} was made from a {family.title}, and {published} is not one; check --base."
        )

    dtype = torch.bfloat16 if bf16 else torch.float32
    with _claimed(source, out, format, overwrite) as (folder, staging):
        if format == "peft":
            _write_adapter(source, family, published, dtype, staging)
        else:
            _write_whole(source, family, published, dtype, staging)
        copy_processor(published, family, processor, staging)
        write_decoding(processor, staging)
        write_text(
            staging / "README.md", model_card(processor, family, published, folder.name, staging, dtype)
        )
    if source.spec.tiling in ("grid", "overlap"):
        notify(
            f"note: its base's processor has no tiling={source.spec.tiling}; the card says how to cut tiles."
        )
    return folder


def _refuse_what_has_no_class(source: ModelSource, run: StrPath) -> None:
    spec = source.spec
    design = (
        "is a ROSE"
        if spec.architecture == "rose"
        else "adds motion to its tokens"
        if spec.motion
        else f"has {len(spec.encoders)} encoders"
        if len(spec.encoders) > 1
        else "has an encoder that is not its base's" * (spec.encoders[0].source != BASE_ENCODER)
    )
    if design:
        raise DriveLeoError(
            f"{run} {design}, and transformers has no class for that; let other tools reach it through "
            f"`drive-leo serve --model {run}`."
        )
    if source.manifest is None:
        raise DriveLeoError(f"{run} is not a run; give the folder that `drive-leo train` wrote.")
    if "prompt" in source.manifest.faults:
        raise DriveLeoError(
            f"{run} would answer otherwise in transformers, since {FAULTS['prompt']}; train it again."
        )


def _write_whole(source: ModelSource, family: Family, base: str, dtype: torch.dtype, folder: Path) -> None:
    ours = load_model(source).model.to(dtype)
    config = read_config(base)
    vars(config).pop("preprocessor", None)
    published = getattr(config, "dtype", None) or getattr(config.text_config, "dtype", None)
    config.tie_word_embeddings = ours.language_model.config.tie_word_embeddings
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    with _building_alone(), init_empty_weights():
        theirs = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    weights = {family.their_name(name): value for name, value in ours.state_dict().items()}
    if _shapes(weights) != _shapes(theirs.state_dict()):
        raise DriveLeoError(f"{base} has other shapes than {source.folder}; give its own base with --base.")
    theirs.load_state_dict(weights, assign=True)
    theirs.tie_weights()
    theirs.generation_config = GenerationConfig()
    quiet_loading()
    theirs.save_pretrained(folder, max_shard_size="5GB")
    name_dtype(
        folder, str(published if published and dtype == torch.float32 else dtype).removeprefix("torch.")
    )


def _shapes(weights: Weights) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}


def _write_adapter(source: ModelSource, family: Family, base: str, dtype: torch.dtype, folder: Path) -> None:
    from peft import LoraConfig

    manifest, run, instead = source.manifest, source.folder, "use --format transformers"
    assert manifest and run
    if manifest.lora is None:
        raise DriveLeoError(f"{run} was not trained with LoRA, so it has no adapter; {instead}.")
    if (manifest.origin and manifest.origin.folder) or manifest.faults:
        raise DriveLeoError(f"{run} is an adapter for other weights than its base's own; {instead}.")
    if wrapper_of(base):
        raise DriveLeoError(f"Only its publisher's code loads {source.spec.base} for an adapter; {instead}.")
    with reading(str(run)):
        ours = load_file(run / ADAPTER_NAME)
    if any(name.startswith("encoders.") for name in ours):
        raise DriveLeoError(f"{run} trained its encoder too, which an adapter cannot hold; {instead}.")
    # An adapter on another base would load without a word, so the base's weights are checked.
    load_model(source, torch.bfloat16, fold=False)

    weights = {family.their_name(name).replace(".default.", "."): value for name, value in ours.items()}
    projector = {name: value for name, value in weights.items() if ".lora_" not in name}
    if _as_published(projector, base):
        weights, projector = {name: weights[name] for name in weights if name not in projector}, {}
    name, revision = located(base)
    LoraConfig(
        base_model_name_or_path=name,
        revision=revision,
        r=manifest.lora.rank,
        lora_alpha=manifest.lora.alpha,
        lora_dropout=manifest.lora.dropout,
        # In full, since the encoder has layers of the same names, and SGLang takes no pattern.
        target_modules=sorted({each.partition(".lora_")[0] for each in weights if ".lora_" in each}),
        modules_to_save=sorted({each.rpartition(".")[0] for each in projector}) or None,
        inference_mode=True,
    ).save_pretrained(folder)
    save_file(
        {f"base_model.model.{name}": value.to(dtype) for name, value in weights.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )


def _as_published(projector: Weights, base: str) -> bool:
    """Whether training left it alone. A run in bf16 has rounded it, which is no change."""
    theirs = read_model(AutoModelForImageTextToText, base, "auto").state_dict()
    return any(
        all(value.float().equal(theirs[name].to(dtype).float()) for name, value in projector.items())
        for dtype in (torch.float32, torch.bfloat16)
    )
