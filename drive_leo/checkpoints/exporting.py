"""Writing a run in other people's formats: its base's own checkpoint, or a PEFT adapter."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, GenerationConfig
from transformers.utils import cached_file

from drive_leo.checkpoints.exclusive import _building_alone
from drive_leo.checkpoints.faults import FAULTS
from drive_leo.checkpoints.loading import ModelSource, load_model, resolve_model
from drive_leo.checkpoints.lora import adapted_layers
from drive_leo.checkpoints.manifest import ADAPTER_NAME
from drive_leo.checkpoints.model_card import model_card, usual_budget
from drive_leo.checkpoints.saving import new_folder, staged
from drive_leo.checkpoints.sources import Weights, quiet_loading, read_config, reading
from drive_leo.errors import DriveLeoError
from drive_leo.families import BY_NAME, family_of
from drive_leo.families.family import Family
from drive_leo.progress import notify
from drive_leo.prompts.processor import Processor
from drive_leo.spec import BASE_ENCODER
from drive_leo.storage.files import StrPath, read_json, write_json, write_text

_PROCESSOR_FILES = [
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "LICENSE"),
]


def export(
    run: StrPath,
    out: StrPath | None = None,
    format: str = "transformers",
    *,
    bf16: bool = False,
    base: StrPath | None = None,
) -> Path:
    """Write a one-encoder run so that it loads with none of our code; by default in `RUN-FORMAT`.

    `format` is `transformers` or `peft`. `base` is where the run's base now is, if it has moved.
    """
    format = format.lower()
    if format not in _WRITERS:
        raise DriveLeoError(f"{format!r} is not a format; choose {' or '.join(_WRITERS)}.")
    source = resolve_model(run)
    _refuse_what_has_no_class(source, run)
    published = source.spec.base
    if base and source.manifest and source.manifest.lora:
        source = resolve_model(run, {"base": str(base)})
        published = source.spec.base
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

    folder = new_folder(source, out, format)
    with staged(folder) as staging:
        staging.mkdir(parents=True)
        _WRITERS[format](source, family, published, torch.bfloat16 if bf16 else torch.float32, staging)
        _copy_processor(published, family, processor, staging)
        _generation_config(processor).save_pretrained(staging)
        card = model_card(processor, family, published, folder.name, is_adapter=format == "peft")
        write_text(staging / "README.md", card)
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
    with reading(str(run)):
        ours = load_file(run / ADAPTER_NAME)
    if any(name.startswith("encoders.") for name in ours):
        raise DriveLeoError(f"{run} trained its encoder too, which an adapter cannot hold; {instead}.")
    # An adapter on another base would load without a word, so the base's weights are checked.
    load_model(source, torch.bfloat16, fold=False)

    weights = {family.their_name(name).replace(".default.", "."): value for name, value in ours.items()}
    LoraConfig(
        base_model_name_or_path=base,
        r=manifest.lora.rank,
        lora_alpha=manifest.lora.alpha,
        lora_dropout=manifest.lora.dropout,
        # The encoder has layers of the same names.
        target_modules=rf"{re.escape(family.language)}\..*\.({'|'.join(adapted_layers(family))})",
        modules_to_save=sorted({name.rpartition(".")[0] for name in weights if ".lora_" not in name}),
        inference_mode=True,
    ).save_pretrained(folder)
    save_file(
        {f"base_model.model.{name}": value.to(dtype) for name, value in weights.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )


_WRITERS: dict[str, Callable[[ModelSource, Family, str, torch.dtype, Path], None]] = {
    "transformers": _write_whole,
    "peft": _write_adapter,
}


def _copy_processor(base: str, family: Family, processor: Processor, folder: Path) -> None:
    """The publisher's files, with the image processor's defaults set to treat frames as training did."""
    for name in _PROCESSOR_FILES:
        with reading(base):
            found = cached_file(
                base,
                name,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
        if found:
            shutil.copyfile(found, folder / name)
    layout, budget = processor.layout, usual_budget(processor.spec)
    if any(family.card_lines(layout, budget)):
        return  # Those options hold only for frames that the card's lines have prepared.

    def matching(settings: dict[str, Any]) -> dict[str, Any]:
        # These older keys would overrule `size`.
        kept = {key: value for key, value in settings.items() if key not in ("min_pixels", "max_pixels")}
        return kept | family.image_options(layout, budget)

    if (path := folder / "preprocessor_config.json").exists():
        write_json(path, matching(read_json(path)))
    if (path := folder / "processor_config.json").exists() and "image_processor" in (
        parts := read_json(path)
    ):
        write_json(path, parts | {"image_processor": matching(parts["image_processor"])})


def _generation_config(processor: Processor) -> Any:
    """The run's own way of decoding, in place of the publisher's sampling and penalties."""
    spec, end = processor.spec, processor.chat.end_token
    sampling = {"do_sample": True, "temperature": spec.temperature, "top_p": spec.top_p, "top_k": 0}
    return GenerationConfig(
        max_new_tokens=spec.max_new_tokens,
        eos_token_id=end,
        pad_token_id=end,
        **(sampling if spec.temperature else {"do_sample": False, "repetition_penalty": 1.0}),
    )
