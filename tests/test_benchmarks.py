"""The benchmarks' check of agreement passes on the real paths, and fails on a broken one."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import engine
from benchmarks.harness.bases import QWENS, save_qwen
from benchmarks.harness.comparisons import Comparison
from benchmarks.harness.plain import PlainQwen
from benchmarks.harness.processes import run, started
from benchmarks.harness.workloads import make_clip
from benchmarks.rose import cost as rose_cost
from drive_leo.checkpoints.loading import load_model, load_processor, resolve_model
from drive_leo.inference import fixed_steps, kv_cache
from drive_leo.model import attention
from drive_leo.scenes import read_scenes
from drive_leo.spec import VISUAL_TOKEN
from drive_leo.training.parts import unfreeze
from drive_leo.training.recipe import load_recipe


def let_questions_see_each_other(monkeypatch):
    for module in (attention, kv_cache):
        monkeypatch.setattr(module, "additive", lambda visible, dtype: torch.zeros_like(visible, dtype=dtype))


@pytest.mark.parametrize("leaking", [False, True])
def test_agreement_is_checked(tiny_model, tiny_scenes, monkeypatch, leaking):
    if leaking:
        let_questions_see_each_other(monkeypatch)
    loaded, scene = load_model(resolve_model(tiny_model)), read_scenes(tiny_scenes)[1]
    unfreeze(loaded.model, load_recipe("lingoqa-8b", {"data": "unused"}))
    comparison = Comparison(loaded, rate=1e9)
    assert comparison.training(scene, 3)["agree"] is not leaking
    assert comparison.prediction(scene, 3, 6)["agree"] is not leaking


@pytest.mark.parametrize("kind", QWENS.values())
def test_a_narrow_qwen_is_held_to_transformers_own(kind, tmp_path, monkeypatch):
    save_qwen(tmp_path, kind)
    loaded = load_model(resolve_model("single-8b", {"base": str(tmp_path)}))
    unfreeze(loaded.model, load_recipe("lingoqa-8b", {"data": "unused"}))
    comparison = Comparison(loaded, 1e9, PlainQwen(loaded.model, str(tmp_path)))
    clip = make_clip(tmp_path, (256, 256), 2, 3, frames=1)
    assert comparison.training(clip, 2)["agree"]
    let_questions_see_each_other(monkeypatch)
    assert not comparison.training(clip, 2)["agree"]


def test_fixed_steps_are_held_to_growing_ones(tiny_model, tiny_scenes, monkeypatch):
    comparison, scene = Comparison(load_model(resolve_model(tiny_model)), 1e9), read_scenes(tiny_scenes)[1]
    assert comparison.fixed_steps(scene, 4)["agree"]
    monkeypatch.setattr(fixed_steps._Stack, "_place", lambda self, prefix, live: 0)
    assert not comparison.fixed_steps(scene, 4)["agree"]


def test_operations_after_the_encoders_are_counted_and_grow_with_the_frames(tiny_model, tmp_path):
    loaded = load_model(resolve_model(tiny_model, {"frames": 2, "tiling": "none"}))
    one, two = (rose_cost.cost(loaded, make_clip(tmp_path, (32, 32), 1, 2, frames)) for frames in (1, 2))
    assert 0 < one["after_encoders"]["gflop"] < two["after_encoders"]["gflop"]


def test_llama_cpp_is_handed_our_own_ids_and_tiles(tiny_model, tmp_path):
    processor = load_processor(tiny_model, {"max_tiles": 2})
    frames = make_clip(tmp_path, (48, 36), 0, 1).frames
    root, ids, tiles = processor.root(processor.plan(frames)), [], []
    for part in engine.llama_root(processor, frames, tmp_path):
        ids += part if isinstance(part, list) else [VISUAL_TOKEN] * processor.layout.tokens_per_tile
        tiles += [] if isinstance(part, list) else [Path(part).read_bytes()]
    assert ids == list(root.ids)
    assert tiles == [np.moveaxis(tile, 0, -1).tobytes() for tile in root.tiles]


def test_a_gain_is_the_median_of_each_rounds_own():
    assert engine.gain([10, 30, 8], [5, 3, 2]) == {"median": 4, "least": 2, "most": 10}


def test_a_side_that_fails_ends_the_run_with_its_log(tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)no room.*error: first failed"):
        run([sys.executable, "-c", "raise SystemExit('no room')"], tmp_path / "first.log")
    with (
        pytest.raises(SystemExit, match=r"(?s)absent\.py.*error: second failed"),
        started(sys.executable, "absent", {}, tmp_path / "second.log") as side,
    ):
        side.ask("package")
