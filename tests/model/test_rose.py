import pytest
import torch
import transformers as hf

from drive_leo.inference.loading import load_engine
from drive_leo.prompts.trees import row_of
from drive_leo.scenes import read_scenes
from drive_leo.training.launch import train
from tests import tiny
from tests.model.helpers import TINY_ROSE, load, run, stir, tree_of


@pytest.fixture(params=["llama", "qwen2", "qwen3"])
def rose_and_language(request, tmp_path):
    base = tiny.make_language_model(tmp_path / "base", request.param)
    spec = TINY_ROSE | {"base": base, "encoders": [tiny.make_encoder(tmp_path / "siglip", "siglip")]}
    return load(tiny.write_yaml(tmp_path / "rose.yaml", **spec)), hf.AutoModelForCausalLM.from_pretrained(
        base
    )


def rotations_of(model, tree):
    return model.embed(row_of([tree]))[1]


def assert_equals_language_model(model, tree, language):
    logits = run(model, tree).logits
    expected = language(row_of([tree]).ids[None]).logits[0, -len(logits) - 1 : -1]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_at_the_start_it_is_its_language_model(rose_and_language, scenes):
    rose, language = rose_and_language
    tree = tree_of(rose.processor, scenes[0])
    assert len(tree.root.tiles)
    assert list(tree.root.ids) == list(rose.processor.plan([]).ids)
    assert_equals_language_model(rose.model, tree, language)


@torch.no_grad()
def test_rotating_activations_equals_rotating_weights_by_orthogonal_matrices(rose_and_language, scenes):
    rose, language = rose_and_language
    stir(rose.model.bridge)
    tree = tree_of(rose.processor, scenes[0])
    rotations = rotations_of(rose.model, tree)
    assert len(rotations) == 7
    for name, blocks in rotations.items():
        rotation, identity = torch.block_diag(*blocks[0]), torch.eye(blocks.shape[1] * blocks.shape[2])
        torch.testing.assert_close(rotation @ rotation.T, identity, atol=1e-5, rtol=0)
        assert (rotation - identity).abs().max() > 0.1
        layer, projection = name.split(".")
        linear = next(
            m for n, m in language.model.layers[int(layer)].named_modules() if n.endswith(projection)
        )
        linear.weight.copy_((rotation @ linear.weight.T).T)
    assert_equals_language_model(rose.model, tree, language)


def test_scenes_in_one_batch_do_not_mix(tiny_model, scenes):
    rose = load(tiny_model, **TINY_ROSE)
    stir(rose.model.bridge)
    red, green = (tree_of(rose.processor, scene, [-1]) for scene in scenes[:2])
    alone = [run(rose.model, tree).logits for tree in (red, green)]
    assert (alone[0][0] - alone[1][0]).abs().max() > 0.01
    torch.testing.assert_close(run(rose.model, red, green).logits, torch.cat(alone), atol=1e-4, rtol=0)


def test_the_generator_alone_learns_what_only_the_frames_can_tell(tiny_model, tmp_path):
    data = tiny.make_scenes(tmp_path / "train", [1] * 6, size=(32, 32))
    design = {f"model.{key}": value for key, value in TINY_ROSE.items()} | {"model.frames": 1}
    settings = {
        "model": tiny_model,
        "data": data,
        "output": tmp_path / "run",
        "deepspeed": None,
        "device": "cpu",
    }
    settings |= {"batch_size": 6, "max_steps": 80, "learning_rate": 0.03, "gradient_checkpointing": False}
    model = load_engine(train("rose-stage1", settings | design), device="cpu")
    unseen = read_scenes(tiny.make_scenes(tmp_path / "test", [1] * 6, size=(32, 32), seed=1))
    answers = [
        model.answer(model.encode(each.frames), [each.questions[0].question])[0].text for each in unseen
    ]
    assert answers == ["red", "green", "blue"] * 2
