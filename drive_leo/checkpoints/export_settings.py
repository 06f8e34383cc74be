"""The small files of an export, which make other people's tools prompt and decode as the run does."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from drive_leo.checkpoints.model_card import usual_budget, usual_count
from drive_leo.checkpoints.sources import read_config, source_file, wrapper_of
from drive_leo.families.family import Family
from drive_leo.prompts.processor import Processor
from drive_leo.storage.files import read_json, write_json, write_text

_TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "LICENSE"),
]
_IMAGES, _VIDEOS = "preprocessor_config.json", "video_preprocessor_config.json"
_PROMPT_FILES = ["chat_template.jinja", "chat_template.json", "processor_config.json", _IMAGES, _VIDEOS]


def copy_processor(base: str, family: Family, processor: Processor, folder: Path) -> None:
    """The publisher's files, with their defaults set to treat frames as training did."""
    wrapper = wrapper_of(base)
    for name in _TOKENIZER_FILES + ([] if wrapper else _PROMPT_FILES):
        if found := source_file(base, name):
            shutil.copyfile(found, folder / name)
    if wrapper:
        # Its publisher keeps these in code that the export does not need.
        images = read_config(base).preprocessor
        videos = {key: value for key, value in images.items() if key != "image_processor_type"}
        write_json(folder / _IMAGES, images)
        write_json(folder / _VIDEOS, videos | {"video_processor_type": "Qwen3VLVideoProcessor"})
        write_text(folder / "chat_template.jinja", wrapper.template)
        tokenizer = read_json(path := folder / "tokenizer_config.json")
        write_json(path, {key: value for key, value in tokenizer.items() if key != "chat_template"})
    spec, layout, budget = processor.spec, processor.layout, usual_budget(processor.spec)
    if any(family.card_lines(layout, budget)):
        return  # Those options hold only for frames that the card's lines have prepared.
    _set_defaults(folder, _IMAGES, "image_processor", family.image_options(layout, budget))
    if spec.video:
        options = family.video_options(layout, budget, usual_count(spec)) | {"do_sample_frames": False}
        _set_defaults(folder, _VIDEOS, "video_processor", options)


def _set_defaults(folder: Path, file: str, part: str, options: Mapping[str, Any]) -> None:
    def matching(settings: dict[str, Any]) -> dict[str, Any]:
        # These older keys would overrule `size`.
        kept = {key: value for key, value in settings.items() if key not in ("min_pixels", "max_pixels")}
        return kept | dict(options)

    if (path := folder / file).exists():
        write_json(path, matching(read_json(path)))
    if (path := folder / "processor_config.json").exists() and part in (parts := read_json(path)):
        write_json(path, parts | {part: matching(parts[part])})


def write_decoding(processor: Processor, folder: Path) -> None:
    """The run's own way of decoding, in place of the publisher's sampling and penalties.

    vLLM and SGLang pass over `do_sample`, and transformers saves no `top_k` without it. So greedy is
    sampling from one token, in all three. There is no limit, which vLLM would lay on every request.
    """
    spec, end = processor.spec, processor.chat.end_token
    sampling = {"temperature": spec.temperature, "top_p": spec.top_p, "top_k": 0}
    GenerationConfig(
        eos_token_id=end,
        pad_token_id=end,
        repetition_penalty=1.0,
        do_sample=True,
        **(sampling if spec.temperature else {"temperature": 1.0, "top_p": 1.0, "top_k": 1}),
    ).save_pretrained(folder)


def name_dtype(folder: Path, dtype: str) -> None:
    """Servers compute in the config's dtype, and SGLang takes float32 there to mean fp16, which overflows."""

    def named(config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        return {
            key: dtype if key in ("dtype", "torch_dtype") else named(each) for key, each in config.items()
        }

    write_json(path := folder / "config.json", named(read_json(path)) | {"dtype": dtype})
