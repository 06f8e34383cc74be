"""Sharing a scene between questions changes no loss, gradient or answer."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from drive_leo.checkpoints.saving import save_model
from drive_leo.errors import DriveLeoError
from drive_leo.inference import decoding, scheduler
from drive_leo.inference.interface import Query
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.model import attention
from drive_leo.prompts.trees import Tree, row_of
from drive_leo.spec import NO_PARENT
from drive_leo.training.parts import checkpoint_activations
from tests.model.helpers import TINY_ROSE, gradients, load, run, stir, tree_of


@pytest.fixture(scope="module")
def leo(tiny_model):
    return load(tiny_model)


@pytest.fixture(params=["leo", "rose"])
def either(request, tiny_model):
    loaded = load(tiny_model, **(TINY_ROSE if request.param == "rose" else {}))
    stir(loaded.model.bridge)
    return loaded


def path_to(tree, index):
    turn = tree.turns[index]
    return [*(path_to(tree, turn.parent) if turn.parent != NO_PARENT else []), turn]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_scenes_give_the_loss_and_gradients_of_their_questions_apart(either, scenes, checkpointing):
    model = either.model.requires_grad_(True).train()
    trees = [
        tree_of(either.processor, scene) for scene in (scenes[1], replace(scenes[3], frames=()), scenes[2])
    ]
    apart = torch.cat(
        [run(model, Tree(tree.root, [turn])).token_losses for tree in trees for turn in tree.turns]
    )
    apart.mean().backward()
    expected = gradients(model)
    if checkpointing:
        checkpoint_activations(model)
    packed = run(model, *trees)
    packed.loss.backward()
    torch.testing.assert_close(packed.token_losses, apart, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(gradients(model), expected, atol=2e-5, rtol=1e-3)
    assert all(value.any() for name, value in expected.items() if name.startswith("bridge."))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.tuples(*(st.integers(-1, last - 1) for last in range(7))), st.sampled_from([7, 512]))
def test_each_turn_equals_its_own_path_in_plain_causal_attention(leo, scenes, parents, block):
    tree = tree_of(leo.processor, scenes[1], parents)
    language = leo.model.language_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "QUERY_BLOCK", block)
        logits = run(leo.model, tree).logits.split([len(turn.answer) for turn in tree.turns])
        patch.setattr(language.config, "_attn_implementation", "eager")
        for index, found in enumerate(logits):
            embeddings, _ = leo.model.embed(
                row_of([Tree(tree.root, [replace(turn, parent=NO_PARENT) for turn in path_to(tree, index)])])
            )
            expected = language(inputs_embeds=embeddings[None]).logits[0, -len(found) - 1 : -1]
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_masks_do_not_grow_as_the_square_of_the_row():
    def mask_cells(turns):
        tree = attention.TreeAttention(
            [3000] + [40] * turns, [NO_PARENT] + [0] * turns, torch.device("cpu"), torch.float32
        )
        return sum(block.mask.numel() for block in tree.blocks if block.mask is not None)

    assert mask_cells(15) < 600 * 3600
    assert mask_cells(400) < 10.5 * mask_cells(40)


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_batched_answers_equal_single_and_streamed_ones(either, scenes, temperature, monkeypatch):
    either.processor.spec = either.processor.spec.model_copy(
        update={"temperature": temperature, "top_p": 0.9}
    )
    model = SceneEngine(either, "tiny")
    model.seed, scene = 0, model.encode(scenes[1].frames)
    queries = [each.question for each in scenes[1].questions] + [Query("And now?", (("Is it red?", "Yes."),))]
    alone = [model.answer(scene, [query])[0].text for query in queries]
    assert len(set(alone)) > 1
    assert [list(model.generate(scene, query))[-1].text for query in queries] == alone
    assert [answer.text for answer in model.answer(scene, queries)] == alone
    monkeypatch.setattr(scheduler, "BRANCH_TOKENS", 90)
    monkeypatch.setattr(decoding, "QUERY_BLOCK", 11)
    assert [answer.text for answer in model.answer(scene, queries)] == alone


def test_a_finished_answer_leaves_the_batch_and_the_rest_are_unchanged(leo, scenes):
    engine = SceneEngine(leo, "tiny")
    scene, questions = engine.encode(scenes[1].frames), [each.question for each in scenes[1].questions]

    def answers(end):
        engine.scheduler.end_token = end
        return [answer.ids for answer in engine.answer(scene, questions)]

    endless = answers(-1)
    end = endless[0][1]
    expected = [each[: each.index(end) + 1] if end in each else each for each in endless]
    assert len(set(map(len, expected))) > 1
    assert answers(end) == expected


def test_log_prob_is_the_training_loss(either, scenes):
    model, scene = SceneEngine(either, "tiny"), scenes[2]
    tree = tree_of(either.processor, scene, [NO_PARENT, 0, NO_PARENT])
    losses = run(either.model, tree).token_losses.split([len(turn.answer) for turn in tree.turns])
    first, second, third = scene.questions
    queries = [first.question, Query(second.question, ((first.question, first.answers[0]),)), third.question]
    found = model.log_prob(model.encode(scene.frames), queries, [each.answers[0] for each in scene.questions])
    assert found == pytest.approx([-float(each.sum()) for each in losses], abs=1e-3)


def test_the_encoders_run_once_a_scene_and_not_at_all_from_the_cache(tiny_model, scenes, tmp_path):
    def ask(**overrides):
        loaded, calls = load(tiny_model, **overrides), []
        for encoder in loaded.model.encoders:
            encoder.register_forward_hook(lambda *_: calls.append(1))
        model, questions = SceneEngine(loaded, "tiny"), [each.question for each in scenes[1].questions]
        return model.log_prob(model.encode(scenes[1].frames), questions, ["Yes"] * 7), len(calls)

    expected, cache = ask(), str(tmp_path)
    assert expected[1] == 2
    assert ask(feature_cache=cache) == expected
    assert ask(feature_cache=cache) == (expected[0], 0)
    smaller_sam = {"encoders.1.image_size": 32}
    assert ask(feature_cache=cache, **smaller_sam) == (ask(**smaller_sam)[0], 1)
    assert ask(feature_cache=cache, tiling="overlap")[0] == pytest.approx(ask(tiling="overlap")[0], abs=1e-4)
    for path in tmp_path.rglob("*.safetensors"):
        path.write_bytes(b"damaged")
    with pytest.raises(DriveLeoError, match="damaged; delete it"):
        ask(feature_cache=cache)


def test_a_saved_model_shares_its_presets_cached_features(tiny_model, scenes, tmp_path):
    cache = {"feature_cache": str(tmp_path / "cache")}
    fresh = load(tiny_model, **cache)
    save_model(fresh, tmp_path / "saved")
    for loaded in (fresh, load(tmp_path / "saved", **cache)):
        run(loaded.model, tree_of(loaded.processor, scenes[0]))
    assert len(list((tmp_path / "cache").iterdir())) == len(fresh.model.encoders)


def test_an_overlong_question_is_refused_with_the_arithmetic(tiny_model, scenes):
    model = SceneEngine(load(tiny_model, context=120), "tiny")
    scene, question = model.encode(scenes[0].frames), "Is there a car? " * 20
    total = scene.tokens + model.count_tokens(question) + 8
    with pytest.raises(
        DriveLeoError, match=rf"{scene.tokens} tokens of frames.* \+ 8 of answer = {total}, over.* 120"
    ):
        model.answer(scene, ["Short?", question])


def test_features_are_stored_in_the_runs_dtype(tiny_model, tmp_path):
    model = load(tiny_model, feature_cache=str(tmp_path)).model
    tiles = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.float32 in {encoder(tiles).dtype for encoder in model.encoders}
        first, again = model.features(tiles), model.features(tiles)
    stored = [load_file(path)["features"] for path in tmp_path.rglob("*.safetensors")]
    assert len(stored) == 2 and {each.dtype for each in (*stored, *first, *again)} == {torch.bfloat16}
