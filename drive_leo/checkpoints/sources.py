"""Reading other people's checkpoints: the only place that knows their classes and weight names."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file, logging

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.model.config import EncoderConfig, to_transformers
from drive_leo.model.encoders import ENCODERS

Weights = dict[str, Tensor]
LANGUAGE_MODELS = ("llama", "qwen2", "qwen3")


class SourceUnavailableError(DriveLeoError):
    """A hub name or folder could not be read."""


@dataclass(frozen=True)
class Family:
    """A kind of vision-language model that can be a base, and where it keeps its parts."""

    name: str
    unshuffle: Callable[[Any], int]
    projector_kind: str
    language: str
    encoder: str
    projector: str


FAMILIES = {
    "internvl": Family(
        "internvl",
        lambda config: round(1 / config.downsample_ratio),
        "mlp",
        "model.language_model",
        "model.vision_tower",
        "model.multi_modal_projector",
    ),
    **dict.fromkeys(
        ("smolvlm", "idefics3"),
        Family(
            "smolvlm",
            lambda config: int(config.scale_factor),
            "linear",
            "model.text_model",
            "model.vision_model",
            "model.connector.modality_projection.proj",
        ),
    ),
}


@contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise SourceUnavailableError(
            f"Could not load {source} ({first_line(error)[:160]}); check the name and your connection to the "
            "Hugging Face hub, or give a folder that holds it."
        ) from None


def read_config(source: str) -> Any:
    with reading(source):
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def read_tokenizer(source: str, config: Any = None) -> Any:
    """Give `config` for a folder of ours, whose kind AutoConfig does not know."""
    with reading(source):
        tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
        if tokenizer.chat_template is None:
            # Some vision-language models keep the template with their processor instead.
            path = cached_file(source, "chat_template.json", _raise_exceptions_for_missing_entries=False)
            if path is None:
                raise DriveLeoError(f"{source} has no chat template; choose an instruction-tuned base model.")
            tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]
    return tokenizer


def read_model(model_class: Any, source: str, dtype: torch.dtype, **options: Any) -> Any:
    """Load a checkpoint, refusing one for which transformers would make up weights."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would list every weight of the parts that we leave behind.
    try:
        with reading(source):
            model, report = model_class.from_pretrained(
                source, dtype=dtype, output_loading_info=True, **options
            )
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise DriveLeoError(f"{source} lacks {len(missing)} weights, such as {missing[0]}; fetch it again.")
    return model


@dataclass(frozen=True)
class BaseWeights:
    language: Weights
    encoder: Weights
    projector: Weights


def read_base(source: str, dtype: torch.dtype) -> BaseWeights:
    family = FAMILIES.get(read_config(source).model_type)
    if family is None:
        return BaseWeights(read_model(transformers.AutoModelForCausalLM, source, dtype).state_dict(), {}, {})
    model = read_model(transformers.AutoModelForImageTextToText, source, dtype)
    language = model.get_submodule(family.language).state_dict(prefix="model.")
    return BaseWeights(
        language | model.lm_head.state_dict(prefix="lm_head."),
        model.get_submodule(family.encoder).state_dict(),
        model.get_submodule(family.projector).state_dict(),
    )


def read_encoder(source: str, config: EncoderConfig, dtype: torch.dtype) -> Weights:
    stored = read_config(source)
    if stored.model_type in FAMILIES:
        return read_base(source, dtype).encoder
    wanted = to_transformers(config.backbone)
    is_sam = wanted.model_type == "sam_vision_model"
    model_class = getattr(transformers, ENCODERS[wanted.model_type].model_class)
    loaded_as = getattr(stored, "vision_config", stored) if is_sam else wanted
    weights: Weights = read_model(model_class, source, dtype, config=loaded_as).state_dict()
    if is_sam and loaded_as.image_size != wanted.image_size:
        _resize_sam_positions(weights, wanted)
    return weights


def _resize_sam_positions(weights: Weights, config: Any) -> None:
    grid = config.image_size // config.patch_size
    table = weights["vision_encoder.pos_embed"]
    resized = F.interpolate(table.float().permute(0, 3, 1, 2), (grid, grid), mode="bicubic")
    weights["vision_encoder.pos_embed"] = resized.permute(0, 2, 3, 1).to(table.dtype).contiguous()
    for name in (
        f"vision_encoder.layers.{i}.attn.rel_pos_{axis}" for i in config.global_attn_indexes for axis in "hw"
    ):
        resized = F.interpolate(weights[name].float().T[None], 2 * grid - 1, mode="linear")
        weights[name] = resized[0].T.to(table.dtype).contiguous()
