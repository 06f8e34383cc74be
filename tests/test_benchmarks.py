"""The benchmarks' check of agreement passes on the real paths, and fails on a broken one."""

import pytest
import torch

from benchmarks.comparisons import Comparison
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.model import attention
from drive_leo.scenes import read_scenes
from drive_leo.training.parts import unfreeze
from drive_leo.training.recipe import load_recipe


@pytest.mark.parametrize("leaking", [False, True])
def test_agreement_is_checked(tiny_model, tiny_scenes, monkeypatch, leaking):
    if leaking:
        monkeypatch.setattr(
            attention, "_additive", lambda visible, dtype: torch.zeros_like(visible, dtype=dtype)
        )
    loaded, scene = load_model(resolve_model(tiny_model)), read_scenes(tiny_scenes)[1]
    unfreeze(loaded.model, load_recipe("lingoqa-8b", {"data": "unused"}))
    comparison = Comparison(loaded, rate=1e9)
    assert comparison.training(scene, 3)["agree"] is not leaking
    assert comparison.prediction(scene, 3, 6)["agree"] is not leaking
