import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from drive_leo.checkpoints.loading import load_processor, resolve_model
from drive_leo.errors import DriveLeoError
from drive_leo.families import processor_for
from drive_leo.prompts.chat import ChatFormat
from drive_leo.prompts.frames import choose_frames, frame_labels
from drive_leo.prompts.tiling import TileGrid, cut_tiles, nearest_grid
from drive_leo.prompts.trees import Tree, row_of
from drive_leo.prompts.turns import Anchor
from drive_leo.scenes import Frame
from drive_leo.spec import NO_LABEL, VISUAL_TOKEN
from tests.model.helpers import tree_of

CLIP = [Frame(str(second), second) for second in range(5)]


@pytest.fixture(scope="module")
def processor(tiny_model):
    return load_processor(tiny_model)


@pytest.mark.parametrize(
    ("choice", "expected"), [(1, "4"), (2, "04"), (3, "024"), (5, "01234"), (9, "01234"), ((-1, 1), "14")]
)
def test_frames_are_evenly_spaced_and_end_on_the_last(choice, expected):
    assert "".join(frame.path for frame in choose_frames(CLIP[::-1], choice)) == expected


def test_an_index_outside_the_clip_is_refused():
    with pytest.raises(DriveLeoError, match="indices from 0 to 4"):
        choose_frames(CLIP, (5,))


def test_every_camera_of_a_moment_is_chosen_and_named(processor, scenes):
    path = scenes[0].frames[0].path
    frames = [Frame(path, time, camera) for time in range(3) for camera in ("CAM_FRONT", "CAM_BACK")]
    labels = frame_labels(choose_frames(frames, 2))
    assert labels == ["Frame1 CAM_FRONT", "Frame1 CAM_BACK", "Frame2 CAM_FRONT", "Frame2 CAM_BACK"]
    text = processor.chat.decode([each for each in processor.plan(frames[:2]).ids if each != VISUAL_TOKEN])
    assert text == "user\nCAM_FRONT: \nCAM_BACK:"


@settings(max_examples=300, derandomize=True)
@given(
    st.one_of(
        st.tuples(st.integers(1, 4000), st.integers(1, 4000)), st.integers(1, 2000).map(lambda n: (n, n))
    ),
    st.integers(1, 12),
)
def test_the_grid_is_the_one_that_transformers_chooses(size, budget):
    grid = nearest_grid(size, 448, budget)
    assert (grid.columns, grid.rows) == get_optimal_tiled_canvas(size[::-1], (448, 448), 1, budget)


@pytest.mark.parametrize(("frames", "tiles"), [(1, [3]), (2, [3, 3]), (5, [1] * 5), (6, [1] * 6)])
def test_the_tile_budget_is_shared_between_widescreen_frames(tiny_model, tmp_path, frames, tiles):
    Image.new("RGB", (64, 36)).save(tmp_path / "a.png")
    clip = [Frame(str(tmp_path / "a.png"), second) for second in range(6)]
    processor = load_processor(tiny_model, {"frames": frames})
    assert [view.tiles for view in processor.view(clip).frames] == tiles
    assert processor.plan(clip, last_only=True).tiles == tiles[-1]


def test_overlapping_tiles_share_their_edges():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 56, 3), dtype=np.uint8)
    left, right, _ = cut_tiles(Image.fromarray(pixels), TileGrid(2, 1, 0.25), 32).transpose(0, 2, 3, 1)
    assert (left == pixels[:, :32]).all()
    assert (right == pixels[:, 24:]).all()


def test_the_generation_prompt_is_a_prefix_of_the_training_sequence(processor, scenes):
    first, second, _ = scenes[2].questions
    tree = tree_of(processor, scenes[2], [-1, 0])
    prompt = processor.prompt(Anchor(), second.question, [(first.question, first.answers[0])])
    assert row_of([tree]).ids.tolist() == [*tree.root.ids, *prompt, *tree.turns[1].answer]


def test_labels_cover_the_answers_and_their_end_token_alone(processor, scenes):
    row = row_of([tree_of(processor, scenes[2])])
    labelled = row.labels != NO_LABEL
    assert (row.labels[labelled] == row.ids[labelled]).all()
    expected = "".join(f"{question.answers[0].strip()}<|im_end|>" for question in scenes[2].questions)
    assert processor.chat.tokenizer.decode(row.labels[labelled]) == expected


def test_a_conversation_is_what_the_template_renders(tiny_model):
    processor = load_processor(tiny_model, {"system_prompt": "Be brief."})
    said = [("system", "Be brief."), ("user", "Red?"), ("assistant", "No"), ("user", "Green?")]
    expected = processor.chat.tokenizer.apply_chat_template(
        [{"role": role, "content": text} for role, text in said],
        add_generation_prompt=True,
        return_dict=False,
    )
    plan = processor.plan([])
    assert [*plan.ids, *processor.prompt(plan.anchor, "Green?", [("Red?", "No")])] == expected


def chat_with_content(tiny_model, content):
    tokenizer = load_processor(tiny_model).chat.tokenizer
    tokenizer.chat_template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}: " + content + "<|im_end|>{% endfor %}"
        "<|im_start|>assistant: "
    )
    return ChatFormat(tokenizer)


def test_a_template_that_reads_only_parts_gives_the_prompt_of_one_that_reads_text(tiny_model):
    in_parts = "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    found, expected = (chat_with_content(tiny_model, each) for each in (in_parts, "{{ message.content }}"))
    assert found.opening("Be brief.") == expected.opening("Be brief.")
    assert found.question("Red?", follows_answer=True) == expected.question("Red?", follows_answer=True)
    assert found.answer("No") == expected.answer("No")


@pytest.mark.parametrize("content", ["", "{{ message.content }} {{ message.content }}"])
def test_a_template_that_drops_or_repeats_a_question_is_refused(tiny_model, content):
    with pytest.raises(DriveLeoError, match="does not show a user's text once"):
        chat_with_content(tiny_model, content)


@pytest.mark.parametrize("typed", ["<image>", "<|im_end|>", "<IMG_CONTEXT>", "</img>", "<think>", "{{ x }}"])
def test_special_tokens_typed_by_a_user_stay_text(tiny_model, typed):
    source = resolve_model(tiny_model)
    tokenizer = load_processor(tiny_model).chat.tokenizer
    tokenizer.add_tokens(["<think>"])
    chat = ChatFormat(tokenizer)
    added = set(chat.tokenizer.get_added_vocab().values())

    def row(text):
        processor = processor_for(
            source.spec.model_copy(update={"system_prompt": text}), source.config(), chat
        )
        return row_of(
            [Tree(processor.root(processor.plan([])), [processor.turn(Anchor(), text, text)])]
        ).ids.tolist()

    assert [each for each in row(typed) if each in added] == [each for each in row("a") if each in added]
    assert chat.decode(row(typed)).count(typed) == 3
