"""Holding a base, as we load and prompt it, to transformers' own processor and model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from drive_leo.checkpoints.loading import LoadedModel, ModelSource, load_model
from drive_leo.checkpoints.sources import read_config, read_model, read_processor
from drive_leo.families import family_of
from drive_leo.prompts.frames import AnyFrame, image_of
from drive_leo.prompts.trees import Tree, Turn, row_of
from drive_leo.spec import VISUAL_TOKEN, ModelSpec

_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


@dataclass(frozen=True)
class BaseCheck:
    """`logit_gap` is the distance between the two first tokens' logits, as a share of their spread."""

    ids_equal: bool
    logit_gap: float
    agrees: bool

    def __str__(self) -> str:
        ids = "equal" if self.ids_equal else "differ from"
        gap = f"{self.logit_gap:.2g} of their spread"
        return f"the base's ids {ids} transformers', and its logits are off by {gap}"


def _ours(loaded: LoadedModel, frames: Sequence[AnyFrame], question: str, device: torch.device) -> Any:
    plan = loaded.processor.plan(frames)
    prompt = loaded.processor.prompt(plan.anchor, question)
    row = row_of([Tree(loaded.processor.root(plan), [Turn(prompt, [0])])])
    return [*plan.ids, *prompt], loaded.model.to(device)(row.to(device)).logits[0].cpu()


@torch.no_grad()
def check_base(
    source: ModelSource, frames: Sequence[AnyFrame], question: str, device: torch.device, dtype: torch.dtype
) -> BaseCheck:
    """On the last frame as one tile. The base is loaded alone, once each way, and one copy at a time."""
    base, system_prompt = source.spec.pinned(source.spec.base), source.spec.system_prompt
    config = read_config(base)
    family = family_of(config)
    encoders = {key: getattr(source.spec, key) for key in ("encoders", "token_grid") if not family.sees}
    spec = ModelSpec(
        base=base, frames=1, max_tiles=1, system_prompt=system_prompt, context=source.spec.context, **encoders
    )
    loaded = load_model(ModelSource(spec), dtype)
    shown = loaded.processor.plan(frames if family.sees else ()).frames[-1:]
    ids, logits = _ours(loaded, shown, question, device)
    layout, tokenizer = loaded.processor.layout, loaded.processor.chat.tokenizer
    thought = loaded.processor.chat.options
    del loaded

    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    said = [("system", system_prompt)] * bool(system_prompt) + [("user", question.strip())]
    if family.sees:
        messages: Any = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in said]
        messages[-1]["content"][:0] = [{"type": "image", "image": image_of(frame)} for frame in shown]
        processor = read_processor(base, config)
        images = {"images_kwargs": family.image_options(layout, 1)}
        inputs = processor.apply_chat_template(messages, processor_kwargs=images, **options, **thought)
        ids = [config.image_token_id if each == VISUAL_TOKEN else each for each in ids]
    else:
        inputs = tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in said], **options, **thought
        )
    model = read_model(AutoModelForImageTextToText if family.sees else AutoModelForCausalLM, base, dtype)
    inputs = {
        key: value.to(device, dtype if value.is_floating_point() else None) for key, value in inputs.items()
    }
    theirs = model.to(device)(**inputs, logits_to_keep=1).logits[0, -1].float().cpu()

    equal = inputs["input_ids"][0].tolist() == ids
    gap = float((logits - theirs).norm() / (theirs - theirs.mean()).norm())
    return BaseCheck(equal, gap, equal and gap < _TOLERANCES[dtype])
