"""The kinds of model that can be a base. Only this package names one."""

from typing import Any

from drive_leo.families import internvl, qwen2_5_vl, qwen3_5, qwen3_vl, qwen_drive, smolvlm, text
from drive_leo.families.family import Family
from drive_leo.model.config import DriveLeoConfig
from drive_leo.prompts.chat import ChatFormat
from drive_leo.prompts.processor import Processor
from drive_leo.spec import ModelSpec

FAMILIES: dict[str, Family] = {
    "internvl": internvl.FAMILY,
    "smolvlm": smolvlm.FAMILY,
    "idefics3": smolvlm.FAMILY,
    "qwen2_5_vl": qwen2_5_vl.FAMILY,
    "qwen3_vl": qwen3_vl.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
}
"""By the `model_type` of a checkpoint's config. Any other checkpoint is taken for a bare language model."""

WRAPPERS = {"qwen_drive": qwen_drive.WRAPPER}
"""Also by `model_type`: checkpoints that hold one of those under another name."""

BY_NAME = {family.name: family for family in (*FAMILIES.values(), text.FAMILY)}
"""By the name that our own configs store."""


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, text.FAMILY)


def processor_for(spec: ModelSpec, config: DriveLeoConfig, chat: ChatFormat) -> Processor:
    return Processor(spec, config.layout(), chat, BY_NAME[config.family])


def known_bases() -> str:
    return ", ".join(family.title for family in BY_NAME.values())
