"""`video: true` is held to transformers' own video path."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from drive_leo.checkpoints.loading import load_processor
from drive_leo.checkpoints.sources import read_processor
from drive_leo.errors import DriveLeoError
from drive_leo.families import BY_NAME
from drive_leo.media.images import Picture
from drive_leo.prompts.trees import Tree, Turn, row_of
from drive_leo.spec import VISUAL_TOKEN
from tests import bases
from tests.model.helpers import load, picture

START, END, PAD = "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"


def clip(count, step, size=(96, 64)):
    """Frames that differ, some way into their recording."""
    return [Picture(picture(size[0] + n, size[1]).resize(size), time=60 + step * n) for n in range(count)]


def asked(loaded, frames):
    plan = loaded.processor.plan(frames)
    turn = Turn(loaded.processor.prompt(plan.anchor, "What next?"), [0])
    return row_of([Tree(loaded.processor.root(plan), [turn])])


def assert_equal_to(theirs, inputs, loaded, row):
    ids = row.ids[:-1].masked_fill(row.ids[:-1] == VISUAL_TOKEN, theirs.config.video_token_id)
    assert ids.tolist() == inputs["input_ids"][0].tolist()
    positions, _ = theirs.model.get_rope_index(**inputs)
    assert row.positions[:, :-1].equal(positions[:, 0])
    theirs.model.rope_deltas = None
    expected = theirs(**inputs, logits_to_keep=1).logits[0]
    torch.testing.assert_close(loaded.model(row).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", bases.QWENS)
@torch.no_grad()
def test_ids_positions_and_logits_equal_transformers_models(model_on, name):
    """Its video processor needs torchvision, so the patches are its image processor's, put in pairs."""
    loaded = load(model_on(name), video=True, frames=5)
    theirs = hf.AutoModelForImageTextToText.from_pretrained(loaded.processor.spec.base)
    processor = read_processor(loaded.processor.spec.base, theirs.config)
    for step, times in ((1.0, ("0.5", "2.5", "4.0")), (10.0, ("5.0", "25.0", "40.0"))):
        frames = clip(5, step)
        stills = processor.image_processor(
            [each.image for each in (*frames, frames[-1])], return_tensors="pt"
        )
        _, rows, columns = stills["image_grid_thw"][0].tolist()
        patches = stills["pixel_values"].view(3, 2, rows * columns, 3, 2, -1)[:, :, :, :, 0]
        pads = PAD * (rows * columns // 4)
        video = "".join(f"<{time} seconds>{START}{pads}{END}" for time in times)
        video = f"{START}{pads * 3}{END}" if name == "qwen2_5_vl" else video
        said = [{"role": "user", "content": video + "What next?"}]
        ids = processor.tokenizer.apply_chat_template(said, add_generation_prompt=True, return_tensors="pt")
        inputs = {
            "input_ids": ids["input_ids"],
            "mm_token_type_ids": 2 * (ids["input_ids"] == theirs.config.video_token_id).int(),
            "pixel_values_videos": patches.permute(0, 2, 3, 1, 4).flatten(0, 1).flatten(1),
            "video_grid_thw": torch.tensor([[3, rows, columns]]),
        }
        if name == "qwen2_5_vl":
            inputs["second_per_grid_ts"] = torch.tensor([2 * step])
        assert_equal_to(theirs, inputs, loaded, asked(loaded, frames))


@pytest.mark.parametrize("name", [name for name in bases.MINIATURES if "Qwen" in name])
@torch.no_grad()
def test_ids_positions_and_logits_equal_transformers_video_processors(model_on, name):
    pytest.importorskip("torchvision")
    loaded = load(model_on(name), video=True, frames=5, max_tiles=5)
    base, layout = loaded.processor.spec.base, loaded.processor.layout
    theirs = hf.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    processor = hf.AutoProcessor.from_pretrained(base)
    said = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What next?"}]}]
    for count, fps, size in ((5, 1, (1280, 720)), (4, 10, (70, 40)), (2, 0.1, (300, 500))):
        frames = clip(count, 1 / fps, size)
        options = BY_NAME[loaded.model.config.family].video_options(layout, 5 // count, count)
        # The two libraries' bicubic filters round differently, so the pixels are held apart from the sizes.
        resized = loaded.processor.view(frames).frames[0].size
        inputs = [
            processor(
                text=[processor.apply_chat_template(said, add_generation_prompt=True)],
                videos=[np.stack([each.image.resize(shown) for each in frames])],
                video_metadata=[{"fps": fps, "total_num_frames": count, "frames_indices": [*range(count)]}],
                do_sample_frames=False,
                do_resize=shown is size,
                return_tensors="pt",
                **options,
            )
            for shown in (size, resized)
        ]
        assert inputs[0]["video_grid_thw"].equal(inputs[1]["video_grid_thw"])
        assert_equal_to(theirs, inputs[1], loaded, asked(loaded, frames))


def test_a_video_takes_three_fifths_of_the_tokens_of_five_stills(model_on):
    frames = clip(5, 1, (640, 360))
    stills, video = (
        load_processor(model_on("qwen3_5"), {"frames": 5, "max_tiles": 10, "video": each}).view(frames)
        for each in (False, True)
    )
    height, width = smart_resize(5, 360, 640, 2, 8, 4096, 6 * 2 * 128**2)
    assert (
        [each.size for each in video.frames] == [each.size for each in stills.frames] == [(width, height)] * 5
    )
    assert 5 * sum(each.tokens for each in video.frames) == 3 * sum(each.tokens for each in stills.frames)


def test_each_camera_is_a_video_and_what_cannot_be_one_is_stills(model_on):
    processor = load_processor(model_on("qwen3_vl"), {"video": True, "frame_times": True})

    def words(frames):
        return processor.chat.decode([each for each in processor.plan(frames).ids if each != VISUAL_TOKEN])

    rig = [replace(each, camera=camera) for each in clip(2, 1) for camera in ("front", "rear")]
    assert words(rig) == "user\nfront: <0.5 seconds>rear: <0.5 seconds>"
    assert words(rig[:2]) == "user\nfront: rear:"
    assert words([clip(2, 1)[0], clip(2, 1, (64, 64))[1]]) == "user\nFrame1 (0.0 s): Frame2 (1.0 s):"
    with pytest.raises(DriveLeoError, match="takes no video"):
        load_processor(model_on("smolvlm"), {"video": True})


@torch.no_grad()
def test_a_second_encoder_sees_the_later_frame_of_each_step(model_on, second_encoder):
    loaded = load(model_on("qwen3_vl"), encoders=["base", second_encoder], video=True, frames=4)
    frames = clip(4, 1)
    row = asked(loaded, frames)
    later = torch.stack([torch.tensor(np.array(each.image)).permute(2, 0, 1) for each in frames[1::2]])
    torch.testing.assert_close(loaded.model.features(row.tiles)[1], loaded.model.features(later)[1])
    assert loaded.model(row).loss.isfinite()
