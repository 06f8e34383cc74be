"""Qwen-Drive is held to the Qwen3.5 inside it, asked as its publisher asks."""

import shutil

import pytest
import torch
import transformers as hf

from drive_leo.checkpoints.checking import check_base
from drive_leo.checkpoints.loading import resolve_model
from drive_leo.inference.pictures import as_frames
from drive_leo.prompts.trees import Tree, Turn, row_of
from drive_leo.spec import VISUAL_TOKEN
from tests import bases
from tests.model.helpers import load, picture


@pytest.fixture(scope="module")
def drive(model_on):
    return resolve_model(model_on(bases.DRIVE)).spec.base


@torch.no_grad()
def test_its_preset_gives_the_publishers_prompt_frames_and_logits(drive, model_on):
    ours = load("qwen-drive-4b", base=drive, system_prompt="Drive.")
    inner = resolve_model(model_on("Qwen3.5-0.8B")).spec.base
    theirs = hf.AutoModelForImageTextToText.from_pretrained(inner, dtype=torch.float32)
    images = [picture(1920, 1080), picture(100, 70)]
    size = {"shortest_edge": 4096, "longest_edge": 921600}
    pixels = hf.Qwen2VLImageProcessorPil.from_pretrained(inner)(images, size=size, return_tensors="pt")
    assert pixels["image_grid_thw"].tolist() == [[1, 44, 80], [1, 4, 6]]
    shown = "".join(f"<|vision_start|>{'<|image_pad|>' * n}<|vision_end|>" for n in (880, 6))
    expected = ours.processor.chat.tokenizer.encode(
        f"<|im_start|>system\nDrive.<|im_end|>\n<|im_start|>user\n{shown}Why?<|im_end|>\n<|im_start|>assistant\n"
    )

    plan = ours.processor.plan(as_frames(images))
    row = row_of([Tree(ours.processor.root(plan), [Turn(ours.processor.prompt(plan.anchor, "Why?"), [0])])])
    visual = row.ids[None, :-1] == VISUAL_TOKEN
    ids = row.ids[None, :-1].masked_fill(visual, theirs.config.image_token_id)
    assert ids.tolist() == [expected]
    logits = theirs(input_ids=ids, mm_token_type_ids=visual.int(), **pixels, logits_to_keep=1).logits[0]
    torch.testing.assert_close(ours.model(row).logits, logits, atol=2e-4, rtol=0)
    assert ours.processor.answer_budget(1000) == 32768 - 1000
    thinking = ours.processor.with_spec(ours.processor.spec.model_copy(update={"think": True}))
    assert thinking.chat.text(thinking.prompt(plan.anchor, "Why?")).endswith("assistant\n<think>\n")


def test_it_needs_only_its_config_weights_and_tokenizer(drive, scenes, tmp_path):
    leave = shutil.ignore_patterns("*preprocessor*", "chat_template*")
    base = str(shutil.copytree(drive, tmp_path / "bare", ignore=leave))
    source = resolve_model("qwen-drive-4b", {"base": base})
    assert check_base(source, scenes[0].frames, "Why?", torch.device("cpu"), torch.float32).agrees
