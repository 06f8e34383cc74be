"""A model with `motion` is told how each tile moved since the frame before, and nothing of other scenes."""

from dataclasses import replace

import pytest
import torch

from drive_leo.checkpoints.exporting import export
from drive_leo.checkpoints.loading import load_processor
from drive_leo.errors import DriveLeoError
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.media.images import Picture
from drive_leo.model.motion import Motion, patch_motion
from drive_leo.prompts.trees import Tree, row_of
from tests.model.helpers import TINY_ROSE, gradients, load, picture, run, save_adapter, tree_of


@pytest.fixture(scope="module")
def moving(second_encoder):
    return {"encoders": ["base", second_encoder], "motion": True}


@pytest.fixture(scope="module")
def adapter(tiny_model, moving, tmp_path_factory):
    return save_adapter(tiny_model, tmp_path_factory.mktemp("run"), **moving)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_a_known_shift_is_found():
    before = noise(1, 9, 9, 64)
    down, right, change = patch_motion(before, before.roll((1, -2), (1, 2)))[0, :, 2:-2, 2:-2]
    torch.testing.assert_close(down, torch.full_like(down, 1 / 8))
    torch.testing.assert_close(right, torch.full_like(right, -2 / 8))
    assert change.min() > 0.5
    assert patch_motion(before, before).abs().max() < 1e-5


def test_patches_come_back_in_the_encoders_own_order(tiny_model, moving):
    model = load(tiny_model, **moving).model
    encoder, tiles = model.encoders[1], (noise(2, 3, 32, 32) * 50).to(torch.uint8)
    patches = encoder.backbone(encoder.pixels(tiles)).last_hidden_state[:, 1:]
    assert encoder.settings.unshuffle > 1
    assert model.bridge.motion._patches(encoder(tiles)).flatten(1, 2).equal(patches)


def test_a_tile_is_compared_with_its_own_place_in_its_own_scene():
    motion, tokens = Motion(0, 2, 2, 8), noise(9, 4, 64)
    # A scene of two frames in three tiles, a blind one, and one of three frames in one tile.
    together = motion([tokens], torch.tensor([0, 0, 0, 1, 1, 1, 0, 1, 2]), [6, 0, 3])
    assert not together[[0, 1, 2, 6]].any()
    for pair in ([0, 3], [1, 4], [2, 5], [6, 7], [7, 8]):
        torch.testing.assert_close(together[pair[1]], motion([tokens[pair]], torch.arange(2), [2])[1])


def test_packed_scenes_learn_what_their_questions_would_apart(adapter, scenes):
    loaded = load(adapter)
    model = loaded.model
    model.bridge.requires_grad_()
    trees = [
        tree_of(loaded.processor, each) for each in (scenes[0], replace(scenes[3], frames=()), scenes[2])
    ]
    apart = torch.cat(
        [run(model, Tree(each.root, [turn])).token_losses for each in trees for turn in each.turns]
    )
    apart.mean().backward()
    expected, packed = gradients(model), run(model, *trees)
    packed.loss.backward()
    torch.testing.assert_close(packed.token_losses, apart, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(gradients(model), expected, atol=2e-5, rtol=1e-3)
    assert expected["bridge.motion.projector.weight"].any()


def test_clips_that_end_on_one_frame_are_read_as_in_training(adapter):
    loaded, read = load(adapter), []
    loaded.model.language_model.model.register_forward_pre_hook(
        lambda _, given, named: read.append(named["inputs_embeds"][0]), with_kwargs=True
    )
    predictor, last = SceneEngine(loaded, "tiny"), Picture(picture(32, 32), time=1)
    for width in (33, 34):
        frames = [Picture(picture(width, width)), last]
        predictor.encode(frames)
        run(loaded.model, Tree(loaded.processor.root(loaded.processor.plan(frames))))
    torch.testing.assert_close(read[0::2], read[1::2])
    place = row_of([Tree(loaded.processor.root(loaded.processor.plan(frames)))]).slots[-1]
    assert not torch.allclose(read[0][place], read[2][place], atol=1e-3)


def test_it_is_not_exported(adapter, tmp_path):
    with pytest.raises(DriveLeoError, match="adds motion"):
        export(adapter, tmp_path / "out")


def test_what_cannot_be_compared_is_refused(tiny_model, model_on, moving):
    for model, settings, reason in (
        (tiny_model, {"motion": True}, "add facebook/dinov2-small"),
        (tiny_model, TINY_ROSE | {"motion": True}, "ROSE has none"),
        (model_on("qwen3_vl"), moving, "square tiles"),
    ):
        with pytest.raises(DriveLeoError, match=reason):
            load_processor(model, settings)
    wide = Picture(picture(64, 32))
    for other in (replace(wide, camera="rear"), Picture(picture(32, 64), time=1)):
        with pytest.raises(DriveLeoError, match="differ in camera or shape"):
            load_processor(tiny_model, moving).plan([wide, other])
