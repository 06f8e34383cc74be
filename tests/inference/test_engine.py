"""The engine's caches and batch change no answer, compute nothing twice, and keep to their budgets."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.fx.experimental.proxy_tensor import make_fx

from drive_leo.errors import DriveLeoError
from drive_leo.inference import scheduler
from drive_leo.inference.interface import Decoding, Query, overlapped
from drive_leo.inference.pictures import as_frames
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.inference.writing import Token, Writer
from drive_leo.prompts.trees import Tree, Turn
from tests.model.helpers import TINY_ROSE, load, run, stir

QUESTIONS = ["Is it red?", "How many cars are there on the road ahead?", "Why?"]


@pytest.fixture(scope="module", params=["leo", "rose", "qwen3_vl", "qwen3_5"])
def loaded(request, tiny_model, model_on):
    if request.param.startswith("qwen"):
        return load(model_on(request.param))
    loaded = load(tiny_model, max_new_tokens=6, **(TINY_ROSE if request.param == "rose" else {}))
    stir(loaded.model.bridge)
    return loaded


@pytest.fixture
def leo(tiny_model):
    return load(tiny_model)


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 32, 3), dtype=np.uint8)


@torch.no_grad()
def slow_answer(loaded, frames, query, limit=6):
    """The whole sequence again for every token, with nothing kept."""
    processor, chat = loaded.processor, loaded.processor.chat
    plan = processor.plan(frames)
    root, prompt, ids = processor.root(plan), processor.prompt(plan.anchor, query.question, query.history), []
    while len(ids) < limit and chat.end_token not in ids:
        ids.append(int(run(loaded.model, Tree(root, [Turn(prompt + ids, [0])])).logits.argmax()))
    return chat.decode(ids)


def record_passes(model):
    """How many tokens each pass through the language model reads, and a handle that stops the record."""
    passes = []
    return passes, model.language_model.model.norm.register_forward_hook(
        lambda _, __, out: passes.append(out.shape[1])
    )


def ask_at_once(engine, calls, decoding=None):
    """Hold the engine until every call is in its queue, so that what shares a batch is not left to chance."""
    release, arrived = threading.Event(), threading.Semaphore(0)
    submit = engine.scheduler.submit

    def submit_and_tell(jobs):
        submit(jobs)
        arrived.release()

    with ThreadPoolExecutor(len(calls) + 1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.scheduler, "submit", submit_and_tell)
        pool.submit(engine.scheduler.run, lambda: (arrived.release(), release.wait(60)))
        assert arrived.acquire(timeout=60)
        futures = []
        for scene, queries in calls:
            futures.append(pool.submit(engine.answer, scene, queries, decoding))
            assert arrived.acquire(timeout=60)
        release.set()
    return futures


@pytest.mark.parametrize("fixed_steps", [False, True])
def test_scenes_share_a_batch_and_each_answer_is_the_slow_one(loaded, scenes, monkeypatch, fixed_steps):
    monkeypatch.setattr(scheduler, "MOST_ROWS", 7)
    monkeypatch.setattr(scheduler, "BURST", 3)
    engine = SceneEngine(loaded, "tiny", fixed_steps=fixed_steps)
    clips = [scenes[0].frames, (), scenes[1].frames[:1], scenes[2].frames]
    calls = [(engine.encode(frames), QUESTIONS) for frames in clips]
    passes, recording = record_passes(loaded.model)
    found = [[answer.written for answer in each.result()] for each in ask_at_once(engine, calls)]
    recording.remove()
    assert found == [[slow_answer(loaded, frames, Query(each)) for each in QUESTIONS] for frames in clips]
    assert len({text for texts in found for text in texts}) > 3
    assert len(passes) <= 4 + 2 * 6 < 4 * 6


def test_a_finished_answer_makes_room_for_the_next(leo, scenes, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_ROWS", 2)
    engine = SceneEngine(leo, "tiny")
    scene = engine.encode(scenes[0].frames)
    expected = [engine.answer(scene, [each], Decoding(5))[0] for each in QUESTIONS]
    long = engine.generate(scene, "Go on.", Decoding(4000))
    next(long)
    assert [engine.answer(scene, [each], Decoding(5))[0] for each in QUESTIONS] == expected
    passes, _ = record_passes(leo.model)
    long.close()
    engine.answer(scene, QUESTIONS[:2], Decoding(5))
    assert len(passes) < 1000
    assert not engine.scheduler._running


def test_fixed_steps_replay_from_one_recording_that_never_reads_a_value(loaded, scenes):
    if loaded.processor.spec.architecture == "rose":
        pytest.skip("ROSE's steps have no fixed shape")
    recordings = []

    def record(step):
        # As a CUDA graph does, this keeps the operations and addresses, and fails if a value is read.
        recordings.append(make_fx(lambda: step())())
        return recordings[-1]

    plain, replayed = (
        SceneEngine(loaded, "plain"),
        SceneEngine(loaded, "fixed", fixed_steps=True, capture=record),
    )
    for scene in scenes[:3]:
        expected, found = (
            each.answer(each.encode(scene.frames), QUESTIONS, Decoding(12)) for each in (plain, replayed)
        )
        assert [each.text for each in found] == [each.text for each in expected]
        assert [each.confidence for each in found] == pytest.approx(
            [each.confidence for each in expected], rel=1e-3
        )
    assert len(recordings) == 1


def test_a_frame_is_encoded_once_whichever_clips_files_and_cameras_share_it(leo, tmp_path):
    tiles = []
    leo.model.encoders[0].register_forward_hook(lambda _, given, __: tiles.append(len(given[0])))
    engine, settings = SceneEngine(leo, "tiny"), {"frames": 5}
    clips = [as_frames([noise(second) for second in range(first, first + 5)]) for first in range(3)]
    encoded = list(overlapped(engine, lambda clip: engine.encode(clip, settings=settings), clips))
    assert sum(tiles) == 7
    Image.fromarray(noise(0)).save(tmp_path / "copy.png")
    assert (
        engine.encode([*as_frames(tmp_path / "copy.png"), *clips[0][1:]], settings=settings).prefix
        is encoded[0].prefix
    )
    engine.encode([replace(frame, time=0, camera=str(frame.time)) for frame in clips[1]])
    assert sum(tiles) == 7
    fresh = SceneEngine(leo, "tiny")
    expected = fresh.log_prob(fresh.encode(clips[2], settings=settings), ["Why?"], ["No"])
    assert engine.log_prob(encoded[2], ["Why?"], ["No"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("fixed_steps", [False, True])
def test_a_follow_up_reads_none_of_its_history_again(loaded, scenes, fixed_steps):
    engine, frames = SceneEngine(loaded, "tiny", fixed_steps=fixed_steps), scenes[1].frames
    scene, history = engine.encode(frames), ()
    for question in QUESTIONS:
        query = Query(question, history)
        passes, recording = record_passes(loaded.model)
        (answer,) = engine.answer(scene, [query])
        recording.remove()
        assert answer.written == slow_answer(loaded, frames, query)
        # A random model's last answer may come back as other tokens, and is then read again.
        before = engine.count_tokens(Query(history[-1][0], history[:-1])) if history else 0
        assert passes[0] <= engine.count_tokens(query) - before
        history += ((question, answer.text),)


def test_caches_keep_to_their_budget_and_the_engine_lets_go_of_the_model(tiny_model):
    engine = SceneEngine(load(tiny_model), "tiny", cache_megabytes=0.1)
    held = weakref.WeakSet()
    for seed in range(40):
        held.add((scene := engine.encode(as_frames(noise(seed)))).prefix)
        engine.answer(scene, QUESTIONS, Decoding(2))
    caches = engine._frames._held, engine._scenes, engine.scheduler._pasts
    assert 0.05 * 2**20 < sum(cache.nbytes for cache in caches) <= 0.1 * 2**20
    gc.collect()
    assert len(held) <= 0.05 * 2**20 / scene.nbytes
    model = weakref.ref(engine.model)
    for thread in [each for each in threading.enumerate() if each.name == "drive-leo engine"]:
        thread.join(60)
    del engine, caches
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("fixed_steps", [False, True])
@pytest.mark.parametrize("fault", ["not finite", "out of memory"])
def test_a_failing_question_does_not_take_its_batch_with_it(leo, scenes, capsys, fault, fixed_steps):
    engine = SceneEngine(leo, "tiny", fixed_steps=fixed_steps)
    first, second = (engine.encode(scene.frames) for scene in scenes[:2])
    expected = [engine.answer(scene, QUESTIONS) for scene in (first, second)]
    (poison,) = leo.processor.chat.encode(["~"])

    def fail(_, given, embeddings):
        if fault == "out of memory" and poison in given[0]:
            raise torch.OutOfMemoryError("out of memory")
        return embeddings.masked_fill((given[0] == poison)[:, None], torch.nan)

    leo.model.get_input_embeddings().register_forward_hook(fail)
    good, bad, other = ask_at_once(engine, [(first, QUESTIONS), (first, ["~"]), (second, QUESTIONS)])
    assert [good.result(), other.result()] == expected
    with pytest.raises(DriveLeoError, match=fault):
        bad.result()
    assert capsys.readouterr().err.count("a batch failed") == 1


def test_closing_overlapped_abandons_its_calls(leo, scenes):
    engine, ended = SceneEngine(leo, "tiny"), []
    scene, begun, over = engine.encode(scenes[0].frames), threading.Event(), threading.Event()

    def work(long):
        if not long:
            return begun.wait(60)
        try:
            for _ in engine.generate(scene, "Why?", Decoding(8000)):
                begun.set()
        except DriveLeoError as error:
            ended.append(str(error))
        over.set()

    results = overlapped(engine, work, [True, False], ordered=False)
    assert next(results) is True
    results.close()
    assert over.wait(60)
    assert "its caller had gone" in ended[0]


def test_decoding_goes_with_the_call(leo, scenes):
    engine = SceneEngine(leo, "tiny")
    scene = engine.encode(scenes[0].frames)

    def ask(**given):
        return engine.answer(scene, ["Why?"], Decoding(**given))[0]

    assert (ask().tokens, ask(max_new_tokens=3).tokens) == (8, 3)
    assert ask().prompt_tokens == scene.tokens + engine.count_tokens("Why?")
    assert ask(temperature=2, seed=1) == ask(temperature=2, seed=1) != ask(temperature=2, seed=2)
    assert ask(temperature=1e-40) == ask()
    with pytest.raises(DriveLeoError, match="top_p=2"):
        ask(top_p=2)


def test_the_chance_of_yes_is_there_whatever_the_answer(leo, scenes):
    engine, chat = SceneEngine(leo, "tiny"), leo.processor.chat
    plan = leo.processor.plan(scenes[0].frames)
    turns = [leo.processor.turn(plan.anchor, question, "") for question in QUESTIONS]
    chances = run(leo.model, Tree(leo.processor.root(plan), turns)).logits.softmax(-1)
    yes, no = (chances[:, chat.first_tokens(word)].sum(1) for word in ("yes", "no"))
    found = engine.yes_probabilities(engine.encode(scenes[0].frames), QUESTIONS)
    assert found == pytest.approx((yes / (yes + no)).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("stop", "texts", "cut_short"),
    [
        ((), ["A", "A caf", "A caf", "A café", "A café.", "A café. Next"], True),
        ((". N",), ["A", "A caf", "A caf", "A café", "A café", "A café"], False),
        (("fé", "x"), ["A", "A ca", "A ca", "A ca"], False),
    ],
)
def test_text_only_grows_and_ends_before_a_stop(stop, texts, cut_short):
    pieces = [b" A", b" caf", b"\xc3", b"\xa9", b".", b" Next"]

    def text_of(ids):
        return b"".join(pieces[each] for each in ids).decode(errors="replace")

    tokens = [Token(index, -1.0, False) for index in range(6)]
    answers = list(Writer(text_of, str, 0, 6, decoding=Decoding(stop=stop)).answers(tokens))
    assert ([each.text for each in answers], answers[-1].cut_short) == (texts, cut_short)
