"""A Qwen's packed questions have the losses and gradients of the same questions apart, in transformers."""

import numpy as np
import pytest
import torch
import transformers as hf

from drive_leo.checkpoints.lora import LoraSpec, add_adapter
from drive_leo.checkpoints.sources import read_processor
from drive_leo.families import BY_NAME
from drive_leo.inference.pictures import as_frames
from drive_leo.prompts.trees import Tree
from drive_leo.spec import NO_PARENT, VISUAL_TOKEN
from drive_leo.training.parts import checkpoint_activations
from tests.bases import QWENS
from tests.model.helpers import gradients, load, run, stir

SCHEMES = {"independent": [-1, -1, -1, -1], "chain": [-1, 0, 1, 2], "stochastic": [-1, 0, -1, 0]}


def trees_of(processor, parents):
    """Two scenes whose frames differ in shape, and a blind one, with turns of very different lengths."""
    random = np.random.default_rng(0)
    trees = []
    for sizes in ([(24, 40), (24, 40)], [], [(48, 16)]):
        plan = processor.plan(
            as_frames([random.integers(0, 256, (*size, 3), dtype=np.uint8) for size in sizes])
        )
        turns = [
            processor.turn(
                plan.anchor, "Is it red? " * (1 + 5 * n * n), "Yes, there is one." * (n % 2), parent
            )
            for n, parent in enumerate(parents[: 2 + len(sizes)])
        ]
        trees.append((plan, Tree(processor.root(plan), turns)))
    return trees


def path_to(tree, index):
    turn = tree.turns[index]
    return [*(path_to(tree, turn.parent) if turn.parent != NO_PARENT else []), *turn.question, *turn.answer]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", QWENS)
def test_in_full_and_with_checkpointing(model_on, name, scheme):
    ours = load(model_on(name))
    family, base = BY_NAME[name], ours.processor.spec.base
    theirs = hf.AutoModelForImageTextToText.from_pretrained(base).train()
    images = read_processor(base, theirs.config).image_processor
    planned, apart = trees_of(ours.processor, SCHEMES[scheme]), []
    for plan, tree in planned:
        pixels = images([frame.image for frame in plan.frames], return_tensors="pt") if plan.frames else {}
        for index, turn in enumerate(tree.turns):
            ids = torch.tensor([[*tree.root.ids, *path_to(tree, index)]])
            visual = ids == VISUAL_TOKEN
            inputs = {"input_ids": ids.masked_fill(visual, theirs.config.image_token_id), **pixels}
            theirs.model.rope_deltas = None
            logits = theirs(**inputs, mm_token_type_ids=visual.int(), use_cache=False).logits
            answer = torch.tensor(turn.answer)
            apart.append(
                torch.nn.functional.cross_entropy(logits[0, -len(answer) - 1 : -1], answer, reduction="none")
            )
    torch.cat(apart).mean().backward()

    model = ours.model.requires_grad_(True).train()
    checkpoint_activations(model)
    packed = run(model, *(tree for _, tree in planned))
    packed.loss.backward()
    torch.testing.assert_close(packed.token_losses, torch.cat(apart), atol=2e-4, rtol=1e-5)
    found = {family.their_name(key): value for key, value in gradients(model).items()}
    torch.testing.assert_close(found, gradients(theirs), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", QWENS)
def test_with_lora_and_a_second_encoder(model_on, second_encoder, name):
    loaded = load(model_on(name), encoders=["base", second_encoder])
    model, trees = (
        loaded.model.train(),
        [tree for _, tree in trees_of(loaded.processor, SCHEMES["stochastic"])],
    )
    add_adapter(model, LoraSpec(rank=2, alpha=2))
    for layer in model.language_model.model.layers:
        mixer = getattr(layer, "linear_attn", None) or layer.self_attn
        assert any(hasattr(part, "lora_A") for part in mixer.children())
    for part in model.modules():
        if hasattr(part, "lora_B"):
            stir(part.lora_B)
    model.bridge.requires_grad_(True)
    apart = []
    for tree in trees:
        for index, turn in enumerate(tree.turns):
            alone = type(turn)(path_to(tree, index)[: -len(turn.answer)], turn.answer)
            apart.append(run(model, Tree(tree.root, [alone])).token_losses)
    torch.cat(apart).mean().backward()
    expected = gradients(model)
    checkpoint_activations(model)
    packed = run(model, *trees)
    packed.loss.backward()
    torch.testing.assert_close(packed.token_losses, torch.cat(apart), atol=2e-4, rtol=1e-5)
    torch.testing.assert_close(gradients(model), expected, atol=1e-4, rtol=1e-3)
    assert all(value.any() for value in expected.values())
