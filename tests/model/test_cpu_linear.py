"""The CPU's tuned paths equal the plain ones."""

import pytest
import torch
import torch.nn.functional as F

from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.model import cpu_linear
from tests.model.helpers import load

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN")


@pytest.fixture
def convolved_rows(monkeypatch):
    """Sends even tiny layers through the convolution, and lists how many rows each call had."""
    rows, convolution = [], cpu_linear.linear_by_convolution

    def watched(inputs, *weights):
        rows.append(inputs.shape[:-1].numel())
        return convolution(inputs, *weights)

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC"})
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(cpu_linear, "linear_by_convolution", watched)
    return rows


@pytest.mark.parametrize("shape", [(2, 37), (1, 15, 64), (1, 256, 5), (257, 37), (2, 9, 20, 64)])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_the_convolution_equals_a_linear_layer(shape, biased, strided):
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (
        torch.randn(size, generator=generator) for size in (shape, (101, shape[-1]), (101,))
    )
    inputs = inputs.mT.contiguous().mT if strided else inputs
    bias = bias if biased else None
    found = cpu_linear.linear_by_convolution(inputs, weight, bias)
    torch.testing.assert_close(found, F.linear(inputs, weight, bias), atol=1e-5, rtol=1e-5)


def test_a_layer_that_learns_is_left_alone(convolved_rows):
    layer, inputs = torch.nn.Linear(4, 3), torch.ones(5, 4)
    with cpu_linear.quick_linears(inputs.device):
        layer(inputs)
        assert not convolved_rows
        layer.requires_grad_(False)(inputs)
    assert convolved_rows == [5]


@pytest.mark.parametrize(
    ("processor", "expected"), [("Intel Xeon 2.00GHz", [15]), ("AMD EPYC", [2, 15, 300, 15])]
)
def test_intel_convolves_only_decoding_steps_of_large_layers(
    processor, expected, convolved_rows, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": processor})
    with cpu_linear.quick_linears(torch.device("cpu")):
        for rows, width in ((1, 1024), (2, 1024), (15, 1024), (300, 1024), (15, 512)):
            F.linear(torch.ones(rows, width), torch.ones(width, width))
    assert convolved_rows == expected


def test_answers_have_the_same_probabilities_either_way(tiny_model, scenes, convolved_rows, monkeypatch):
    loaded = load(tiny_model)

    def confidences():
        engine = SceneEngine(loaded, "tiny")
        scene = engine.encode(scenes[1].frames)
        answers = engine.answer(scene, [each.question for each in scenes[1].questions])
        return [answer.confidence for answer in answers], scene.tokens

    quick, root_tokens = confidences()
    assert {root_tokens, len(scenes[1].questions)} < set(convolved_rows)
    convolved_rows.clear()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert quick == pytest.approx(confidences()[0], rel=1e-4)
    assert not convolved_rows


def test_a_compiled_layer_is_left_to_the_compiler(convolved_rows):
    layer, inputs = torch.nn.Linear(4, 3).requires_grad_(False), torch.ones(5, 4)
    with cpu_linear.quick_linears(inputs.device):
        # The "eager" backend would replay the layer as Python, which is then not compiled code.
        found = torch.compile(layer, backend="aot_eager", fullgraph=True)(inputs)
    torch.testing.assert_close(found, layer(inputs))
    assert not convolved_rows


@pytest.mark.parametrize("bias", [None, (2, 3, 300, 40), (300, 40), (2, 1, 1, 40)])
def test_attention_by_products_equals_pytorchs(bias):
    query, key, value = (torch.randn(2, tokens, 3, 8).transpose(1, 2) for tokens in (300, 40, 40))
    bias = bias and torch.randn(bias)
    found = cpu_linear.attention_by_products(query, key, value, bias, 0.7)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(query, key, value, bias, scale=0.7))


def test_only_a_frozen_encoders_attention_in_bf16_goes_by_products(convolved_rows, monkeypatch):
    calls, by_products = [], cpu_linear.attention_by_products
    monkeypatch.setattr(cpu_linear, "attention_by_products", lambda *a: calls.append(a) or by_products(*a))
    monkeypatch.setattr(cpu_linear, "can_pack_bf16", lambda: True)
    monkeypatch.setattr(cpu_linear, "FEWEST_KEYS", 4)
    half, seen = torch.randn(1, 2, 4, 8).bfloat16(), torch.ones(4, 4, dtype=torch.bool).tril()
    cases = [
        (half.float(), {}),
        (half.clone().requires_grad_(), {}),
        (half[:, :, :3], {}),
        (half, {"is_causal": True}),
        (half, {"attn_mask": seen}),
        (half, {"attn_mask": None, "dropout_p": 0.0, "is_causal": False}),
    ]
    for number, (inputs, options) in enumerate(cases, 1):
        with cpu_linear.quick_linears(inputs.device):
            found = F.scaled_dot_product_attention(inputs, inputs, inputs, **options)
        expected = F.scaled_dot_product_attention(inputs, inputs, inputs, **options)
        torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
        assert len(calls) == (number == len(cases))
