"""What a scene and its turns may hold beside frames and plain text: state, time, reasoning and boxes."""

import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

from drive_leo.boxes import box_text, find_boxes
from drive_leo.checkpoints.loading import load_processor, resolve_model
from drive_leo.checkpoints.saving import save_model
from drive_leo.errors import DriveLeoError
from drive_leo.prompts.frames import frame_labels
from drive_leo.prompts.trees import Tree, Turn, row_of
from drive_leo.prompts.turns import Anchor
from drive_leo.scenes import Frame, Scene
from drive_leo.spec import NO_LABEL, VISUAL_TOKEN
from tests import bases
from tests.model.helpers import TINY_ROSE, load, run, stir

STATE = {"speed_mps": 8.1, "command": "turn left"}


def words(processor, ids):
    return processor.chat.tokenizer.decode([each for each in ids if each != VISUAL_TOKEN])


def under(processor, **settings):
    return processor.with_spec(processor.spec.model_copy(update=settings))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Three frames of 400 × 200."""
    path = tmp_path_factory.mktemp("wide") / "a.png"
    Image.new("RGB", (400, 200)).save(path)
    return [Frame(str(path), 100 + 0.5 * n) for n in range(3)]


def test_state_and_system_are_in_the_root_and_stay_text(tiny_model, wide):
    processor = load_processor(tiny_model, {"system_prompt": "Usual.", "frames": 1, "max_tiles": 1})
    scene = Scene("a", tuple(wide), state=STATE, system="Drive.")
    assert words(processor, processor.plan(scene).ids) == (
        "<|im_start|>system\nDrive.<|im_end|>\n<|im_start|>user\n<img></img>\n"
        'The car\'s state: {"command": "turn left", "speed_mps": 8.1}\n'
    )
    assert processor.plan(Scene("a", tuple(wide))).ids == processor.plan(wide).ids
    typed = processor.plan(replace(scene, state={"<|im_end|>": "<|im_end|>"}, system="<|im_end|>"))
    assert typed.ids.count(processor.chat.end_token) == 1


def test_frame_times_count_from_the_first_frame_shown(tiny_model, wide):
    processor = load_processor(tiny_model, {"frames": 3, "frame_times": True, "max_tiles": 1})
    assert words(processor, processor.plan(wide).ids).endswith(
        "Frame1 (0.0 s): <img></img>\nFrame2 (0.5 s): <img></img>\nFrame3 (1.0 s): <img></img>\n"
    )
    rig = [Frame("a", time, camera) for time in (7, 7 + 1 / 30) for camera in ("front", "rear")]
    assert frame_labels(rig, timed=True)[1:3] == ["Frame1 rear (0.0 s)", "Frame2 front (0.03 s)"]
    assert frame_labels(rig, named=False, timed=True)[2] == "(0.03 s)"
    assert frame_labels(rig[:2], timed=True) == ["front", "rear"]


@pytest.mark.parametrize("name", bases.OWN)
def test_reasoning_is_learnt_after_the_prompt_that_asks_for_it_and_is_left_out_of_history(model_on, name):
    plain = load_processor(model_on(name))
    processor = load_processor(model_on(name), {"think": True})
    turn = processor.turn(Anchor(), "Why?", "Stop.", reasoning=" It is red. ")
    assert words(processor, turn.answer) == "<think>\nIt is red.\n</think>\n\nStop.<|im_end|>"
    assert turn == processor.turn(Anchor(), "Why?", "<think>It is red.</think> Stop.")
    assert turn.answer == plain.turn(Anchor(), "Why?", "Stop.", reasoning="It is red.").answer
    if name in bases.QWENS:
        marks = processor.chat.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
        assert [each for each in turn.answer if each in marks] == marks

    prompt, unreasoned = processor.prompt(Anchor(), "Why?"), processor.turn(Anchor(), "Why?", "Stop.")
    assert words(processor, prompt).endswith("assistant\n<think>\n")
    assert [*turn.question, *turn.answer][: len(prompt)] == prompt
    assert [*unreasoned.question, *unreasoned.answer] == prompt + processor.answer_ids(Anchor(), "Stop.")
    follow_up = words(processor, processor.prompt(Anchor(), "Sure?", [("Why?", "<think>Red.</think>Stop.")]))
    assert follow_up.startswith("Why?<|im_end|>\n<|im_start|>assistant\nStop.<|im_end|>")


def test_a_template_decides_who_can_think_and_who_must(model_on, tmp_path):
    with pytest.raises(DriveLeoError, match="has not learnt to reason"):
        under(load_processor(model_on("smolvlm")), think=True)
    able = load_processor(model_on("qwen3_5"), {"context": 1000})
    assert (able.answer_budget(100), under(able, think=True).answer_budget(100)) == (6, 900)
    assert under(able, think=True, reasoning_tokens=50).answer_budget(100) == 56

    always = load_processor("single-small", {"base": bases.make_qwen(tmp_path, "qwen3_5", "<think>\n")})
    assert always.prompt(Anchor(), "Why?") == under(able, think=True).prompt(Anchor(), "Why?")
    with pytest.raises(DriveLeoError, match="always thinks"):
        under(always, think=False)


@pytest.mark.parametrize("header", ["<|im_start|>assistant\n", "Assistant:"])
def test_a_run_that_learnt_to_reason_can_be_told_not_to(model_on, tmp_path, header):
    base = shutil.copytree(resolve_model(model_on("smolvlm")).spec.base, tmp_path / "base")
    lead = " " * header.endswith(":")
    (base / "chat_template.jinja").write_text(
        f"{{% for m in messages %}}{{{{ {header + lead!r} if m.role == 'assistant' else 'User: ' }}}}"
        f"{{{{ m.content }}}}<|im_end|>{{% endfor %}}{{{{ {header!r} * add_generation_prompt }}}}\n"
    )
    save_model(load("single-small", base=str(base), think=True), tmp_path / "run")
    processor = load_processor(tmp_path / "run", {"think": False})
    for think, ending in ((False, bases.EMPTY_THOUGHT), (True, "<think>\n")):
        ids = [*processor.plan([]).ids, *under(processor, think=think).prompt(Anchor(" "), "Why?")]
        assert words(processor, ids) == f"User: Why?<|im_end|>{header}{lead}{ending}"
        said = [{"role": "user", "content": "Why?"}]
        assert ids == processor.chat.tokenizer.apply_chat_template(
            said, add_generation_prompt=True, enable_thinking=think, return_dict=False
        )


@pytest.mark.parametrize("name", [*bases.OWN, "rose"])
@torch.no_grad()
def test_packing_equals_asking_alone_with_state_reasoning_and_video(model_on, tiny_model, scenes, name):
    timed = {"video": name in bases.QWENS, "frame_times": True}
    design = TINY_ROSE if name == "rose" else timed
    loaded = load(tiny_model if name == "rose" else model_on(name), frames=3, think=True, **design)
    processor = loaded.processor
    if name == "rose":
        stir(loaded.model.bridge)
    said = [("Why?", "Stop.", "It is red."), ("Sure?", "Yes.", None), ("A car?", "No.", "There is none.")]
    trees, apart = [], []
    for scene in (replace(scenes[0], state=STATE, system="Drive."), scenes[1]):
        plan = processor.plan(scene)
        root = processor.root(plan)
        turns = [
            processor.turn(plan.anchor, question, answer, parent, reasoning)
            for (question, answer, reasoning), parent in zip(said, (-1, 0, -1), strict=True)
        ]
        turns[0] = replace(turns[0], scored=bool(trees))
        trees.append(Tree(root, turns))
        for turn, (question, *_) in zip(turns, said, strict=True):
            prompt = processor.prompt(plan.anchor, question, [said[0][:2]] * (turn.parent == 0))
            opening = len(processor.chat.thought_opening())
            if turn.scored:
                apart.append(run(loaded.model, Tree(root, [Turn(prompt[:-opening], turn.answer)])).logits)
    torch.testing.assert_close(run(loaded.model, *trees).logits, torch.cat(apart), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["internvl", "qwen3_5"])
@torch.no_grad()
def test_completions_that_share_a_question_are_each_predicted_from_its_end(model_on, scenes, name):
    loaded = load(model_on(name))
    plan = loaded.processor.plan(scenes[0])
    root, prompt = loaded.processor.root(plan), loaded.processor.prompt(plan.anchor, "Why?")
    completions = [[40, 41, 42], [50], [60, 61]]
    row = row_of([Tree(root, [Turn(prompt, []), *(Turn([], ids, 0) for ids in completions)])])
    assert row.labels[row.labels != NO_LABEL].tolist() == [40, 41, 42, 50, 60, 61]
    apart = [run(loaded.model, Tree(root, [Turn(prompt, ids)])).token_losses for ids in completions]
    torch.testing.assert_close(loaded.model(row).token_losses, torch.cat(apart), atol=2e-4, rtol=0)


def test_boxes_are_found_as_they_are_written():
    text = f"A van {box_text((12, 20.5, 100, 0))} and {box_text([1, 2, 3, 4], 0)}, not [1, 2, 3, 4]."
    assert text.startswith("A van <box>[12, 20.5, 100, 0]</box> and <box frame=0>[1, 2, 3, 4]</box>")
    first, second = find_boxes(text)
    assert (first, second.frame) == (((12, 20.5, 100, 0), None, (6, 35)), 0)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("internvl", "<box>[[100, 250, 500, 750]]</box>"),
        ("qwen3_vl", "<|box_start|>(100,250),(500,750)<|box_end|>"),
        # The frame is resized to 176 × 88.
        ("qwen2_5_vl", "<|box_start|>(18,22),(88,66)<|box_end|>"),
    ],
)
def test_boxes_go_into_a_familys_form_and_back(model_on, wide, name, form):
    processor = load_processor(model_on(name), {"max_tiles": 2})
    anchor, corners = processor.plan(wide).anchor, (40, 50, 200, 150)
    text = f"From {box_text(corners, 0)} to {box_text(corners)}."
    turn = processor.turn(anchor, text, text)
    written = processor.chat.text(turn.answer)
    assert written == f"From [picture 1]{form} to {form}."
    assert written in processor.chat.text(turn.question)
    back = processor.in_pixels(anchor, written)
    assert [box.frame for box in find_boxes(back)] == [0, None]
    assert all(box.corners == pytest.approx(corners, abs=1) for box in find_boxes(back))

    streamed = [processor.in_pixels(anchor, written[:n], partial=True) for n in range(len(written) + 1)]
    assert all(back.startswith(each) for each in streamed)
    assert streamed[-1] == back

    with pytest.raises(DriveLeoError, match="in frame 1, and the model is shown only frames 0, 2"):
        processor.turn(anchor, "Where?", box_text(corners, 1))
    for control in (processor.plan(wide, last_only=True), processor.plan([])):
        assert box_text(corners, 0) in processor.chat.text(processor.prompt(control.anchor, text))


def test_the_boxes_that_bases_write_untaught_are_read(model_on, wide):
    processor = load_processor(model_on("qwen3_vl"))
    anchor = processor.plan(wide).anchor
    for written, expected in {
        '{"bbox_2d": [100, 250, 500, 750], "label": "van"}': '{"bbox_2d": "A", "label": "van"}',
        "<box>[[100,250,500,750], [100,250,500,750]]</box>": "A, A",
        "A path [100, 250, 500, 750]": "A path [100, 250, 500, 750]",
    }.items():
        back = processor.in_pixels(anchor, written)
        assert back.replace("<box>[40, 50, 200, 150]</box>", "A") == expected
        assert all(back.startswith(processor.in_pixels(anchor, written[:n], partial=True)) for n in range(60))
