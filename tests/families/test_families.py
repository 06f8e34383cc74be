"""Every family of bases is held to transformers' own processor and model."""

import re
import shutil

import pytest
import torch
import transformers as hf

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.blueprint import build_config, shipped_config
from drive_leo.checkpoints.checking import check_base
from drive_leo.checkpoints.loading import load_processor, resolve_model
from drive_leo.checkpoints.saving import save_model
from drive_leo.checkpoints.sources import read_config, read_processor
from drive_leo.errors import DriveLeoError
from drive_leo.families import BY_NAME, FAMILIES
from drive_leo.inference.interface import Query
from drive_leo.inference.loading import load_engine
from drive_leo.inference.pictures import as_frames
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.prompts.chat import ChatFormat, is_control
from drive_leo.prompts.trees import Tree, Turn, row_of
from drive_leo.spec import VISUAL_TOKEN
from tests import bases
from tests.model.helpers import TINY_ROSE, load, picture, run, tree_of, visual_tokens

EVERY_BASE = [*bases.OWN, *bases.MINIATURES]
QUESTION = "What is 12 m ahead…… a café?"
CASES = {
    "no frame": {"shapes": []},
    "one frame": {"shapes": [(0.7, 0.6)]},
    "two tiled frames": {"shapes": [(2, 1), (1, 2)]},
    "a system prompt": {"shapes": [(0.4, 0.3)], "system": "Be brief."},
    "a follow-up": {"shapes": [(0.4, 0.3)], "history": (("Is it red?", "Yes, it is."),)},
}


def their_inputs(processor, images, options, system, history):
    def said(role, text):
        return {"role": role, "content": [{"type": "text", "text": text}]}

    turns = [
        said(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    messages = [*turns, said("user", QUESTION)]
    messages[0]["content"][:0] = [{"type": "image"}] * len(images)
    text = processor.apply_chat_template(
        [said("system", system)] * bool(system) + messages, add_generation_prompt=True
    )
    if text.endswith(bases.EMPTY_THOUGHT):
        # Our one departure: the empty thought stays in every turn.
        text = re.sub("assistant\n(?!<think>)", "assistant\n" + bases.EMPTY_THOUGHT, text)
    pictures = {"images": images, "images_kwargs": options} if images else {}
    return processor(text=[text], return_tensors="pt", **pictures)


def test_every_family_has_a_base_in_the_shared_test(model_on):
    assert {resolve_model(model_on(name)).config().family for name in bases.OWN} == {
        family.name for family in FAMILIES.values()
    }


@pytest.mark.parametrize("name", EVERY_BASE)
@torch.no_grad()
def test_ids_positions_logits_and_answers_equal_transformers(model_on, name):
    ours = load(model_on(name), frame_labels=False)
    base, layout, chat = ours.processor.spec.base, ours.processor.layout, ours.processor.chat
    theirs = hf.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    processor, predictor = read_processor(base, theirs.config), SceneEngine(ours, name)
    for case, given in CASES.items():
        images = [picture(layout.tile_size * wide, layout.tile_size * high) for wide, high in given["shapes"]]
        system, history, budget = (
            given.get("system", ""),
            given.get("history", ()),
            2 if len(images) > 1 else 1,
        )
        inputs = their_inputs(
            processor,
            images,
            BY_NAME[ours.model.config.family].image_options(layout, budget),
            system,
            history,
        )
        settings = {"system_prompt": system, "max_tiles": budget * max(len(images), 1)}
        prompts = ours.processor.with_spec(ours.processor.spec.model_copy(update=settings))
        plan = prompts.plan(as_frames(images))
        row = row_of([Tree(prompts.root(plan), [Turn(prompts.prompt(plan.anchor, QUESTION, history), [0])])])

        ids = row.ids[:-1].masked_fill(row.ids[:-1] == VISUAL_TOKEN, theirs.config.image_token_id)
        assert ids.tolist() == inputs["input_ids"][0].tolist(), case
        if "image_grid_thw" in inputs:
            positions, _ = theirs.model.get_rope_index(
                ids[None], inputs["mm_token_type_ids"], inputs["image_grid_thw"]
            )
            assert row.positions[:, :-1].equal(positions[:, 0]), case
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": chat.end_token}
        expected = theirs.generate(
            **inputs, **greedy, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
        torch.testing.assert_close(ours.model(row).logits, expected.logits[0], atol=2e-4, rtol=0, msg=case)
        (answer,) = predictor.answer(
            predictor.encode(plan.frames, settings=settings), [Query(QUESTION, history)]
        )
        written = expected.sequences[0, len(ids) :]
        assert answer.text == processor.tokenizer.decode(written, skip_special_tokens=True).strip(), case
        chances = torch.cat(expected.logits).log_softmax(-1)[range(len(written)), written]
        assert answer.confidence == pytest.approx(float(chances.mean().exp()), rel=1e-3), case

    controls = {
        key: token.content for key, token in chat.tokenizer.added_tokens_decoder.items() if is_control(token)
    }
    typed = "".join(controls.values())
    assert not controls.keys() & set(chat.encode([typed]))
    assert [each for each in chat.question(typed) if each in controls] == [
        each for each in chat.question("a") if each in controls
    ]
    assert all(
        re.search("box|ref|quad", controls[each]) for each in controls.keys() & chat.answer(typed)[:-1]
    )


@pytest.mark.parametrize("name", ["internvl", *bases.MINIATURES])
def test_the_config_alone_counts_the_parameters_that_are_loaded(model_on, name):
    source = resolve_model(model_on(name))
    theirs = hf.AutoModelForImageTextToText.from_pretrained(source.spec.base)
    assert skeleton(source.config()).num_parameters() == theirs.num_parameters()


@pytest.mark.parametrize("name", bases.MINIATURES)
def test_the_shipped_shapes_are_the_publishers(name):
    if not bases.HUB.is_dir():
        pytest.skip("the publishers' own config files are not beside this checkout")
    spec = resolve_model("single-8b", {"base": f"{'Qwen' if 'Qwen' in name else 'OpenGVLab'}/{name}"}).spec
    shipped, real = (
        build_config(spec, shipped_config),
        build_config(spec, lambda _: read_config(str(bases.HUB / name))),
    )
    assert shipped.layout() == real.layout()
    sizes = [
        {key: each.shape for key, each in skeleton(config).named_parameters()} for config in (shipped, real)
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("name", bases.OWN)
def test_a_saved_model_with_a_second_encoder_answers_as_it_did(
    model_on, second_encoder, scenes, tmp_path, name
):
    loaded = load(model_on(name), encoders=["base", second_encoder])
    save_model(loaded, tmp_path)
    tree = tree_of(loaded.processor, scenes[2])
    torch.testing.assert_close(run(load(tmp_path).model, tree).logits, run(loaded.model, tree).logits)


@pytest.mark.parametrize("name", bases.QWENS)
def test_a_second_encoders_tokens_take_their_partners_positions(model_on, second_encoder, name):
    single, leo = load(model_on(name)), load(model_on(name), encoders=["base", second_encoder])
    frames = as_frames([picture(64, 40), picture(24, 48)])
    alone, both = (row_of([Tree(each.processor.root(each.processor.plan(frames)))]) for each in (single, leo))
    for turn in (0, 1):
        assert both.positions[:, both.slots[turn::2]].equal(alone.positions[:, alone.slots])
    assert both.positions[:, both.ids != VISUAL_TOKEN].equal(alone.positions[:, alone.ids != VISUAL_TOKEN])
    torch.testing.assert_close(
        visual_tokens(leo.model, both.tiles)[:, 0::2], visual_tokens(single.model, alone.tiles)
    )


def test_a_second_encoders_features_lie_where_their_partners_do(model_on, second_encoder):
    model = load(model_on("qwen3_vl"), encoders=["base", second_encoder]).model
    dark = torch.zeros(1, 3, 32, 96, dtype=torch.uint8)
    lit = dark.clone()
    lit[..., 8:16, 80:88] = 255
    change = (model.features(lit)[1] - model.features(dark)[1])[0].norm(dim=1)
    assert divmod(int(change.argmax()), 12) == (1, 10)


@pytest.mark.parametrize("prefix", ["", "hf:"])
@pytest.mark.parametrize(("max_tiles", "tokens", "size"), [(2, 252, (168, 96)), (6, 720, (288, 160))])
def test_max_tiles_binds_frames_that_keep_their_shape(model_on, prefix, max_tiles, tokens, size):
    model = model_on("qwen3_vl")
    name = f"hf:{resolve_model(model).spec.base}" if prefix else model
    predictor = load_engine(name, settings={"max_tiles": max_tiles})
    view = predictor.view(as_frames([picture(640, 360)] * 2))
    assert [(each.tiles, each.tokens, each.size) for each in view.frames] == [
        (max_tiles // 2, tokens, size)
    ] * 2
    assert 0 < view.tokens - 2 * tokens < 40


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (TINY_ROSE, "ROSE cannot rotate"),
        ({"tiling": "grid"}, "each frame whole"),
        ({"encoders": ["base", "base"], "merge": "append"}, "not a known encoder|partners"),
    ],
)
def test_a_design_that_a_base_cannot_carry_is_refused(model_on, settings, reason):
    with pytest.raises(DriveLeoError, match=reason):
        load(model_on("qwen3_5"), **settings)


def test_a_base_that_cannot_be_run_exactly_is_refused_by_name(model_on, tmp_path):
    hf.Qwen3VLMoeConfig().save_pretrained(tmp_path / "moe")
    with pytest.raises(DriveLeoError, match="qwen3_vl_moe, a mixture of experts"):
        load("single-small", base=str(tmp_path / "moe"))
    base = shutil.copytree(resolve_model(model_on("qwen3_5")).spec.base, tmp_path / "base")
    (base / "tokenizer.json").unlink()
    bases.rewrite(
        base / "tokenizer_config.json", lambda values: values.update(tokenizer_class="Qwen3_5Tokenizer")
    )
    with pytest.raises(DriveLeoError, match="has no vocabulary"):
        load("single-small", base=str(base))
    bases.rewrite(
        base / "config.json", lambda values: values.update(quantization_config={"quant_method": "fp8"})
    )
    with pytest.raises(DriveLeoError, match="is quantised"):
        load("single-small", base=str(base))


def test_a_template_that_thinks_unless_told_is_told_not_to(tmp_path):
    thought = "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
    chat = load_processor("single-small", {"base": bases.make_qwen(tmp_path, "qwen3_5", thought)}).chat
    assert chat.tokenizer.decode(chat.question("Why?")).endswith(bases.EMPTY_THOUGHT)


def test_a_tokenizer_that_puts_a_space_after_every_mark_is_followed(model_on):
    tokenizer = hf.AutoTokenizer.from_pretrained(resolve_model(model_on("internvl")).spec.base)
    tokenizer.backend_tokenizer.pre_tokenizer.prepend_scheme = "always"
    chat = ChatFormat(tokenizer)
    ids = chat.encode(chat.opening("")) + chat.question("Is it red?") + chat.answer("Yes")
    assert ids == tokenizer.encode(
        "<|im_start|>user\nIs it red?<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>"
    )


@pytest.mark.parametrize("name", bases.OWN)
def test_the_check_that_users_run_agrees_and_can_fail(model_on, scenes, monkeypatch, name):
    def check():
        return check_base(
            resolve_model(model_on(name)), scenes[0].frames, QUESTION, torch.device("cpu"), torch.float32
        )

    assert check().agrees
    monkeypatch.setattr("drive_leo.prompts.processor.image_of", lambda frame: picture(64, 36))
    assert (check().ids_equal, check().agrees) == (True, False)


def test_damaged_weights_on_disk_are_not_blamed_on_the_hub(model_on, tmp_path):
    base = shutil.copytree(resolve_model(model_on("smolvlm")).spec.base, tmp_path / "base")
    (base / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(DriveLeoError, match="damaged or incomplete") as refusal:
        load("single-small", base=str(base))
    assert "hub" not in str(refusal.value).replace(str(base), "")


def test_loading_leaves_the_download_bars_on(model_on):
    from huggingface_hub import utils

    utils.enable_progress_bars()
    load(model_on("smolvlm"))
    assert not utils.are_progress_bars_disabled()
