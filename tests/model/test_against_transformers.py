"""With one encoder, our model is transformers' own; with two, it has the paper's shape."""

import copy

import pytest
import torch
import transformers as hf
from PIL import Image
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import _prompt_single_image, _prompt_split_image

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.blueprint import build_config, shipped_config
from drive_leo.checkpoints.loading import load_processor, resolve_model
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.model import sam_attention
from drive_leo.scenes import Question, Scene, frames_from_images
from drive_leo.spec import VISUAL_TOKEN
from tests import tiny
from tests.model.helpers import load, run, tree_of

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize(("language", "tied"), [("llama", False), ("qwen2", True), ("qwen3", False)])
def test_one_encoder_equals_internvl(tmp_path, scenes, language, tied):
    base = tiny.make_internvl(tmp_path / "base", language, tied)
    ours = load(tiny.write_yaml(tmp_path / "model.yaml", base=base, max_new_tokens=6))
    scene = scenes[0]
    images = [Image.open(scene.frames[index].path) for index in (0, 2)]
    tiler = GotOcr2ImageProcessorPil(
        size={"height": 32, "width": 32}, crop_to_patches=True, max_patches=3,
        image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225],
    )  # fmt: skip
    pixels = tiler(images, return_tensors="pt").pixel_values
    frame = f"<img>{'<IMG_CONTEXT>' * 12}</img>\n"
    content = f"Frame1: {frame}Frame2: {frame}{scene.questions[0].question}"
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    prompt, answer = tokenizer.encode(text), tokenizer.encode("red<|im_end|>")
    theirs = hf.InternVLForConditionalGeneration.from_pretrained(base)

    expected = theirs(input_ids=torch.tensor([prompt + answer]), pixel_values=pixels).logits[
        0, len(prompt) - 1 : -1
    ]
    torch.testing.assert_close(
        run(ours.model, tree_of(ours.processor, scene)).logits, expected, atol=1e-4, rtol=0
    )

    generated = theirs.generate(
        input_ids=torch.tensor([prompt]), pixel_values=pixels, max_new_tokens=6, eos_token_id=answer[-1]
    )
    predictor = SceneEngine(ours, "tiny")
    (said,) = predictor.answer(predictor.encode(scene.frames), [scene.questions[0].question])
    assert said.text == tokenizer.decode(generated[0, len(prompt) :], skip_special_tokens=True).strip()


@pytest.mark.real_weights
@torch.no_grad()
def test_one_encoder_equals_real_smolvlm(tmp_path, scenes):
    image = Image.open(scenes[0].frames[0].path).resize((512, 512))
    image.save(tmp_path / "frame.png")
    scene = Scene(
        "s", frames_from_images([tmp_path / "frame.png"]), (Question("q", "What colour is it?", ("Red.",)),)
    )
    ours = load("single-small", base=SMOLVLM)
    tokenizer = ours.processor.chat.tokenizer
    content = [{"type": "image"}, {"type": "text", "text": "What colour is it?"}]
    turns = [
        {"role": "user", "content": content},
        {"role": "assistant", "content": [{"type": "text", "text": "Red."}]},
    ]
    marks = _prompt_single_image(64, "<fake_token_around_image>", "<image>", "<global-img>")
    ids = tokenizer.encode(
        tokenizer.apply_chat_template(turns, tokenize=False).replace("<image>", marks).strip()
    )
    pixels = SmolVLMImageProcessorPil.from_pretrained(SMOLVLM)(
        [[image]], do_image_splitting=False, size={"longest_edge": 512}, return_tensors="pt"
    ).pixel_values
    theirs = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)

    logits = run(ours.model, tree_of(ours.processor, scene)).logits
    expected = theirs(input_ids=torch.tensor([ids]), pixel_values=pixels).logits[0, -len(logits) - 1 : -1]
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.real_weights
def test_a_tiled_frame_is_marked_as_smolvlm_marks_it(tmp_path):
    Image.new("RGB", (1500, 1000)).save(tmp_path / "frame.png")
    processor = load_processor("single-small", {"base": SMOLVLM})
    marks = _prompt_split_image(64, 2, 3, "<fake_token_around_image>", "<image>", "<global-img>")
    tokenizer = processor.chat.tokenizer
    image = tokenizer.convert_tokens_to_ids("<image>")
    ids = processor.plan(frames_from_images([tmp_path / "frame.png"])).ids
    assert [image if each == VISUAL_TOKEN else each for each in ids] == tokenizer.encode(
        f"<|im_start|>User:{marks}"
    )


def test_leo_8b_has_the_papers_size():
    config = build_config(resolve_model("leo-8b").spec, shipped_config)
    model = skeleton(config)
    encoders, projectors = (
        sum(each.numel() for each in part.parameters()) for part in (model.encoders, model.bridge)
    )
    assert (int(encoders / 1e6), int((encoders + projectors) / 1e6)) == (612, 679)
    assert [(each.grid**2, each.width) for each in model.encoders] == [(256, 4096)] * 2
    assert config.layout().tokens_per_tile == 512
    first, second = torch.zeros(2, 256, 4096), torch.ones(2, 256, 4096)
    assert model.bridge.merge([first, second])[:, :, 0].tolist() == [[0, 1] * 256] * 2


def test_tokens_alternate_between_the_encoders_within_a_tile(tiny_model):
    model = load(tiny_model).model
    tiles = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    tokens = model.bridge(model.features(tiles))
    for index in range(2):
        torch.testing.assert_close(
            tokens[:, index::2], model.bridge.projectors[index](model.encoders[index](tiles))
        )


@pytest.mark.parametrize("path", ["in slices", "in many slices", "in bands", "without bias"])
def test_sam_equals_eager_attention_forward_and_backward(tiny_model, monkeypatch, path):
    if path == "in many slices":
        monkeypatch.setattr(sam_attention, "BIAS_ELEMENTS", 200)
    if path == "in bands":
        monkeypatch.setattr(sam_attention, "BAND_TOKENS", 1)
    if path == "without bias":  # What a GPU runs.
        monkeypatch.setattr(sam_attention, "attend_in_slices", sam_attention.attend_without_bias)
    ours = load(tiny_model).model.encoders[1].backbone.requires_grad_(True)
    theirs = hf.SamVisionModel._from_config(copy.deepcopy(ours.config), attn_implementation="eager")
    theirs.load_state_dict(ours.state_dict())
    pixels = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    outputs = [model(pixels).last_hidden_state for model in (ours, theirs)]
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-5)
    for output in outputs:
        output.sin().mean().backward()
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, theirs.get_parameter(name).grad, atol=1e-5, rtol=1e-4)
