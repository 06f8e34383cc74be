"""Decoding's way of multiplying few rows equals PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F

from drive_leo.inference import few_rows
from drive_leo.inference.decoding import decode
from drive_leo.inference.predictor import ScenePredictor
from tests.model.helpers import load

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN")


@pytest.mark.parametrize("shape", [(2, 37), (1, 15, 64), (1, 64, 5)])
@pytest.mark.parametrize("biased", [False, True])
def test_the_convolution_equals_a_linear_layer(shape, biased):
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (
        torch.randn(size, generator=generator) for size in (shape, (101, shape[-1]), (101,))
    )
    bias = bias if biased else None
    found = few_rows.linear_by_convolution(inputs, weight, bias)
    torch.testing.assert_close(found, F.linear(inputs, weight, bias), atol=1e-5, rtol=1e-5)


def test_decoding_gives_the_same_logits_either_way(tiny_model, scenes, monkeypatch):
    loaded, rows = load(tiny_model), []
    scene = ScenePredictor(loaded, "tiny").encode(scenes[1].frames)
    prompts = [loaded.processor.prompt(scene.lead, each.question) for each in scenes[1].questions]
    convolution = few_rows.linear_by_convolution

    def watched(inputs, *weights):
        rows.append(inputs.shape[-2])
        return convolution(inputs, *weights)

    def logits(capability):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        return torch.stack(
            [step[2] for step in decode(loaded.model, scene, prompts, loaded.processor.spec, -1)]
        )

    monkeypatch.setattr(few_rows, "linear_by_convolution", watched)
    plain = logits("DEFAULT")
    assert not rows
    torch.testing.assert_close(logits("AVX2"), plain, atol=1e-4, rtol=0)
    assert set(rows) == {len(prompts)}
