"""What a decoding step does, by counting: the keys that it reads, and its waits for the device."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from drive_leo.inference import decoding, kv_cache, scheduler
from drive_leo.inference.decoding import Batch
from drive_leo.inference.fixed_steps import FixedBatch
from drive_leo.inference.interface import Decoding, Query
from drive_leo.inference.sampling import Draw, choose, summary
from drive_leo.inference.scene_engine import SceneEngine
from tests.model.helpers import load

QUESTIONS = ["Is it red?", "How many cars are there on the road ahead?", "Why? Why? Why? Why?"]


@pytest.fixture(scope="module")
def leo(tiny_model):
    return load(tiny_model)


def confidences(answers):
    return pytest.approx([each.confidence for each in answers], rel=1e-3)


@pytest.mark.parametrize("kind", [Batch, FixedBatch])
@torch.no_grad()
def test_a_step_reads_each_live_clip_once_and_no_key_of_a_finished_answer(leo, scenes, monkeypatch, kind):
    engine, batch, read, attend = SceneEngine(leo, "tiny"), kind(leo.model), [], kv_cache._attend
    clips = [engine.encode(scene.frames).prefix for scene in scenes[:2]]

    def counting(query, key, *rest):
        read.append(len(key) * key.shape[2])
        return attend(query, key, *rest)

    def started(clip, questions, tokens):
        branches = [batch.open(clip) for _ in range(questions)]
        batch.read([batch.extend(branch, [5] * tokens) for branch in branches])
        return branches

    def keys_beyond_their_own(branches):
        read.clear()
        batch.step(branches, torch.full([len(branches)], 5))
        return sum(read) / len(clips[0].layers) - sum(len(branch.ids) for branch in branches)

    monkeypatch.setattr(kv_cache, "_attend", counting)
    # Steps for a GPU round a clip's length up, so that few shapes occur.
    first, second = (each.tokens + (-each.tokens % 128 if kind is FixedBatch else 0) for each in clips)
    short, long = started(clips[0], 15, 3), started(clips[1], 4, 300)
    assert keys_beyond_their_own(short + long) == first + second
    for branch in long:
        batch.rewind(branch, 0)
    assert keys_beyond_their_own(short) == keys_beyond_their_own(short[:2]) == first


def test_a_gpus_attention_gives_the_same_answers(leo, scenes, monkeypatch):
    def answers(**options):
        engine = SceneEngine(leo, "tiny", **options)
        asked = [(engine.encode(frames), QUESTIONS) for frames in (scenes[0].frames, ())]
        return [answer for each in engine.answer_all(asked) for answer in each]

    expected = answers()
    monkeypatch.setattr(kv_cache, "_attend", kv_cache.by_products)
    found = answers(fixed_steps=True)
    assert [each.ids for each in found] == [each.ids for each in expected]
    assert [each.confidence for each in found] == confidences(expected)


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_drafts_and_a_lone_copy_save_passes_and_change_no_answer(leo, scenes, monkeypatch, temperature):
    def conversation(free_rows):
        engine, passes = SceneEngine(leo, "tiny", free_rows=free_rows), []
        scene, how = engine.encode(scenes[0].frames), Decoding(40, temperature, seed=1)
        with leo.model.language_model.model.norm.register_forward_hook(lambda *_: passes.append(1)):
            answers = engine.answer(scene, QUESTIONS[:2], how) + engine.answer(scene, QUESTIONS[2:], how)
            answers += engine.answer(scene, [Query("And?", ((QUESTIONS[2], answers[2].text),))], how)
        return answers, len(passes)

    monkeypatch.setattr(decoding, "_LONE_ROOM", 7)
    found, fewer = conversation(6)
    monkeypatch.setattr(decoding, "LONE_TOKENS", 0)
    expected, passes = conversation(1)
    assert [each.ids for each in found] == [each.ids for each in expected]
    assert [each.confidence for each in found] == confidences(expected)
    assert temperature or fewer < passes


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation] += 1
        return operation(*args, **kwargs or {})


def test_a_batch_is_drawn_without_reading_a_value_in_as_many_operations_as_two_rows():
    def operations(rows):
        # The meta device has no values, so anything that waits for one fails.
        logits, watched = torch.empty(rows, 151_936, device="meta"), torch.tensor([1, 2], device="meta")
        with Operations() as seen:
            table = summary(logits, choose(logits, [Draw(0.7, 0.9, n, 0) for n in range(rows)]), watched, 3)
        assert (table.is_meta, len(table)) == (True, rows)
        return seen.counts

    assert operations(64) == operations(2)


def test_a_gpus_steps_wait_for_their_tokens_once_a_burst(leo, scenes, monkeypatch):
    engine, waits = SceneEngine(leo, "tiny", fixed_steps=True), []
    scene, engine.scheduler.end_token = engine.encode(scenes[0].frames), -1
    for name in ("tolist", "item", "numpy", "__int__", "__float__", "__bool__", "__index__"):
        own = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, own=own: waits.append(own) or own(tensor))
    answers = engine.answer(scene, QUESTIONS, Decoding(1 + 3 * scheduler.BURST, temperature=1))
    assert [each.tokens for each in answers] == [1 + 3 * scheduler.BURST] * 3
    assert len(waits) == 1 + 3


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.7)])
def test_draws_follow_the_distribution_whatever_else_is_in_the_batch(temperature, top_p):
    logits = torch.tensor([0.0, 2, -1, 1, 0.5, -torch.inf, 1.5, -3, 0.2, -0.5])
    expected, order = (logits / temperature).softmax(0).sort(descending=True)
    expected *= expected.cumsum(0) - expected < top_p
    draws = [Draw(temperature, top_p, n // 50, n % 50) for n in range(5000)]
    tokens = choose(logits.expand(5000, -1), draws)
    shares = tokens.bincount(minlength=10)[order] / 5000
    torch.testing.assert_close(shares, expected / expected.sum(), atol=0.02, rtol=0)
    assert not shares[expected == 0].any()
    mixed = choose(logits.expand(21, -1), [Draw(0, 0.1, 0, 0), *draws[:20]])
    assert mixed.tolist() == [1, *tokens[:20].tolist()]
