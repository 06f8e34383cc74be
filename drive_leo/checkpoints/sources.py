"""Reading other people's checkpoints through transformers, with one line for whatever goes wrong.

A source is a folder, a hub name, or `NAME@COMMIT` for one revision of that.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
    ImageProcessingMixin,
    PreTrainedConfig,
)
from transformers.utils import cached_file, is_torchvision_available, logging

from drive_leo.checkpoints.exclusive import _building_alone
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.families import FAMILIES, WRAPPERS, family_of
from drive_leo.families.family import Wrapper
from drive_leo.model.config import EncoderConfig, to_transformers
from drive_leo.model.encoders import ENCODERS
from drive_leo.model.packing import narrowed
from drive_leo.spec import BASE_ENCODER, ModelSpec

Weights = dict[str, Tensor]


class SourceUnavailableError(DriveLeoError):
    """A hub name or folder could not be read."""


def quiet_loading() -> None:
    """Switch off transformers' bars for reading and writing weights, and leave the hub's for downloads."""
    downloads_were_quiet = are_progress_bars_disabled()
    logging.disable_progress_bar()
    if not downloads_were_quiet:
        enable_progress_bars()


def located(source: str) -> tuple[str, str | None]:
    """A source's name and revision."""
    name, _, revision = source.partition("@")
    return (
        (name, revision)
        if revision and not os.path.exists(source) and name.count("/") < 2
        else (source, None)
    )


def _caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    return error is not None and (isinstance(error, kind) or _caused_by(error.__cause__, kind))


def refuse_if_gated(source: str, error: Exception) -> None:
    if _caused_by(error, GatedRepoError):
        name = located(source)[0]
        raise SourceUnavailableError(
            f"{name} is gated; ask for access at https://huggingface.co/{name}, and once you have it, "
            "sign in with `hf auth login` or set HF_TOKEN."
        ) from None


@contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        refuse_if_gated(source, error)
        if os.path.exists(source):
            advice = "its files are damaged or incomplete, so copy or save them again"
        elif isinstance(error, SafetensorError):
            advice = "its downloaded copy is damaged, so fetch it again with `hf download --force-download`"
        elif _caused_by(error, RevisionNotFoundError):
            advice = f"the hub has no such revision, so try its latest with --base {located(source)[0]}@main"
        else:
            advice = (
                "check the name and your connection to the Hugging Face hub, or give a folder that holds it"
            )
        raise SourceUnavailableError(
            f"Could not load {source} ({first_line(error)[:160]}); {advice}."
        ) from None


@contextmanager
def read_for_packing() -> Iterator[None]:
    """Have transformers read weights a tensor at a time, and leave in 16 bits the matrices that fit them.

    A mapped file would stay resident beside the packed copies, and so would the whole model in fp32.
    """

    def opened(path: str, **options: Any) -> Any:
        return safe_open(path, **options | {"backend": "pread"})

    def read(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        weight: Tensor = stored[...]
        return narrowed(weight) if dtype == torch.float32 else weight.to(device=device, dtype=dtype)

    with (
        patch("transformers.modeling_utils.safe_open", opened),
        patch("transformers.core_model_loading._materialize_copy", read),
    ):
        yield


def source_file(source: str, file: str) -> Path | None:
    """One of a source's files, fetched if need be, or None if it has none."""
    name, revision = located(source)
    with reading(source):
        path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def with_revisions(spec: ModelSpec) -> ModelSpec:
    """The spec with the commit that each of its sources on the hub has now, unless it names one."""
    revisions = {}
    for source in dict.fromkeys([spec.base, *(each.source for each in spec.encoders)]):
        if source != BASE_ENCODER and not os.path.exists(source):
            # The hub's cache keeps each file in a folder that is named for its commit.
            path = source_file(spec.pinned(source), "config.json")
            if path and re.fullmatch("[0-9a-f]{40}", path.parent.name):
                revisions[source] = path.parent.name
    return spec.model_copy(update={"revisions": revisions})


def _written_config(source: str, local_files_only: bool = False) -> dict[str, Any]:
    name, revision = located(source)
    with reading(source):
        written, _ = PreTrainedConfig.get_config_dict(
            name, revision=revision, local_files_only=local_files_only
        )
    return dict(written)


def wrapper_of(source: str) -> Wrapper | None:
    """What lies around the base, if its publisher has put a class of their own there."""
    return WRAPPERS.get(_written_config(source).get("model_type", ""))


def read_config(source: str, *, local_files_only: bool = False) -> Any:
    """With `preprocessor` set to its image processor's settings, where those decide a frame's size."""
    (name, revision), written = located(source), _written_config(source, local_files_only)
    with reading(source):
        if wrapper := WRAPPERS.get(written.get("model_type", "")):
            if not isinstance(written.get(wrapper.config_key), dict):
                raise ValueError(f"config.json has no {wrapper.config_key}")
            config = to_transformers(written[wrapper.config_key])
            config.preprocessor = wrapper.images(written)
            return config
        config = AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False, local_files_only=local_files_only
        )
        family = family_of(config)
        if family.sees and config.tie_word_embeddings:
            # Where the file is silent, that is only the class's default.
            inner = getattr(config.text_config, "tie_word_embeddings", True)
            config.tie_word_embeddings = written.get("tie_word_embeddings", inner)
        if family.pixel_range(config):
            with suppress(OSError):
                config.preprocessor = ImageProcessingMixin.get_image_processor_dict(name, revision=revision)[
                    0
                ]
    return config


def read_tokenizer(source: str, config: Any = None) -> Any:
    """Give `config` for a folder of ours, whose kind AutoConfig does not know."""
    (name, revision), wrapper = located(source), wrapper_of(source)
    with reading(source):
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            revision=revision,
            config=read_config(source) if wrapper else config,
            trust_remote_code=False,
        )
        if tokenizer.vocab_size < 100:
            raise DriveLeoError(
                f"{source} has no vocabulary, so it would read no text; restore tokenizer.json."
            )
        if wrapper:
            tokenizer.chat_template = wrapper.template
        if tokenizer.chat_template is None:
            # Some vision-language models keep the template with their processor instead.
            if (path := source_file(source, "chat_template.json")) is None:
                raise DriveLeoError(f"{source} has no chat template; choose an instruction-tuned base model.")
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
    return tokenizer


def _for_images(kind: Any) -> Any:
    parts = [part for part in kind.get_attributes() if part != "video_processor"]
    members = {
        "get_attributes": classmethod(lambda _: parts),
        "video_processor": SimpleNamespace(num_frames=None, fps=None),
    }
    return type(kind.__name__, (kind,), members)


def _processor_for_images(source: str, config: Any) -> Any:
    (name, revision), kind = located(source), PROCESSOR_MAPPING.get(type(config), None)
    if wrapper := wrapper_of(source):
        images = getattr(transformers, f"{config.preprocessor['image_processor_type']}Pil")
        return _for_images(kind)(
            images.from_dict(config.preprocessor), read_tokenizer(source), chat_template=wrapper.template
        )
    if is_torchvision_available() or kind is None or "video_processor" not in kind.get_attributes():
        return AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
    return _for_images(kind).from_pretrained(
        name, revision=revision, video_processor=None, trust_remote_code=False
    )


def read_processor(source: str, config: Any) -> Any:
    """transformers' own. Frames go in as images, so its video part can go where torchvision is absent."""
    try:
        with reading(source):
            processor = _processor_for_images(source, config)
    except ImportError as error:
        reason = " ".join(str(error).split())[:200]
        raise DriveLeoError(f"{source} needs another package ({reason}); install it.") from None
    if not hasattr(processor, "image_processor"):
        raise DriveLeoError(f"{source} has no image processor; save its processor in the same folder.")
    return processor


@_building_alone()
def read_model(model_class: Any, source: str, dtype: torch.dtype | str, **options: Any) -> Any:
    """Load a checkpoint, refusing one for which transformers would make up weights."""
    quiet_loading()
    name, revision = located(source)
    if wrapper := wrapper_of(source):
        options |= {"config": read_config(source), "key_mapping": {f"^{re.escape(wrapper.prefix)}": ""}}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would list every weight of the parts that we leave behind.
    try:
        with reading(source):
            model, report = model_class.from_pretrained(
                name, revision=revision, dtype=dtype, output_loading_info=True, **options
            )
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise DriveLeoError(f"{source} lacks {len(missing)} weights, such as {missing[0]}; fetch it again.")
    return model


@dataclass(frozen=True)
class BaseWeights:
    """The tensors that transformers loaded, and no copies. `tied` is what it made of the output layer."""

    language: Weights
    encoder: Weights
    projector: Weights
    tied: bool = False


def read_base(source: str, dtype: torch.dtype) -> BaseWeights:
    family = family_of(read_config(source))
    kind = transformers.AutoModelForImageTextToText if family.sees else transformers.AutoModelForCausalLM
    model = read_model(kind, source, dtype)
    language = model.get_submodule(family.language).state_dict(prefix="model.")
    language |= model.lm_head.state_dict(prefix="lm_head.")
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    if not family.sees:
        return BaseWeights(language, {}, {}, tied)
    encoder, projector = (
        model.get_submodule(part).state_dict() for part in (family.encoder, family.projector)
    )
    if family.projector_parts:
        projector = {name: encoder.pop(name) for name in projector if name.startswith(family.projector_parts)}
    return BaseWeights(language, encoder, projector, tied)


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
