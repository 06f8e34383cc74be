from pathlib import Path

import numpy as np
import torch
from PIL import Image

from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.checkpoints.lora import LoraSpec, add_adapter
from drive_leo.checkpoints.saving import save_model
from drive_leo.prompts.trees import Tree, row_of
from drive_leo.spec import NO_PARENT

TINY_ROSE = {"architecture": "rose", "encoders": ["base"], "rose": {"every": 2, "blocks": 4, "width": 16}}


def load(model, **settings):
    return load_model(resolve_model(model, settings))


def stir(module):
    """Moves weights off a start at which they would have no effect."""
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)


def picture(width, height):
    coarse = np.random.default_rng(round(width)).integers(0, 256, (9, 16, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((round(width), round(height)), Image.Resampling.BICUBIC)


def save_adapter(model, folder, dtype=torch.float32, size=0.1, **settings):
    """A LoRA run's folder, with an adapter and a bridge that have moved."""
    loaded = load_model(resolve_model(model, settings), dtype, carry=True)
    loaded.lora = LoraSpec(rank=2, alpha=4)
    # PEFT draws from the global generator. Each folder gets a start of its own.
    torch.manual_seed(sum(Path(folder).name.encode()))
    add_adapter(loaded.model, loaded.lora)
    generator = torch.Generator().manual_seed(2)
    for name, parameter in loaded.model.named_parameters():
        if "lora_" in name or name.startswith("bridge."):
            parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
    save_model(loaded, folder)
    return folder


def tree_of(processor, scene, parents=None):
    plan = processor.plan(scene.frames)
    parents = parents or [NO_PARENT] * len(scene.questions)
    turns = [
        processor.turn(plan.anchor, question.question, question.answers[0], parent)
        for question, parent in zip(scene.questions, parents, strict=False)
    ]
    return Tree(processor.root(plan), turns)


def run(model, *trees):
    return model(row_of(trees))


def visual_tokens(model, tiles):
    return model.bridge(model.features(tiles))


def gradients(model):
    found = {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return found
