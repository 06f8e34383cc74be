"""The CPU's tuned paths equal the plain ones."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.checkpoints.lora import carry_adapter
from drive_leo.checkpoints.sources import _unmapped, read_base
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.model import cpu_linear
from drive_leo.model.attention import PrefillAttention
from drive_leo.model.lean_layer import LLAMA_LIKE, LeanLayer
from tests import tiny
from tests.model.helpers import TINY_ROSE, load, run, save_adapter, stir, tree_of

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


@pytest.fixture
def pack(monkeypatch):
    """Packs even tiny layers. oneDNN packs fp32 too, in which a mistake cannot hide behind rounding."""
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 0)
    return cpu_linear.pack_linears


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists what is mapped")
def test_weights_that_are_read_for_packing_leave_no_file_in_memory(tiny_model, tmp_path):
    base = str(shutil.copytree(resolve_model(tiny_model).spec.base, tmp_path / "base"))
    with _unmapped():
        found = read_base(base, torch.float32)
    assert base not in Path("/proc/self/maps").read_text()
    expected = read_base(base, torch.float32)
    assert base in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(found.language, expected.language, atol=0, rtol=0)


@torch.no_grad()
def test_a_lean_layer_equals_each_layer_of_transformers_that_it_replaces(pack):
    replaced = []
    for kind in ("llama", "qwen2", "qwen3", "qwen3_vl_text"):
        shape = tiny.language_shape(kind, range(50)) | {"rms_norm_eps": 0.1, "pad_token_id": 0}
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(**shape)).eval()
        stir(model)
        ids = torch.arange(21)[None]
        expected = model(ids, use_cache=False).last_hidden_state
        replaced.append(type(model.layers[0]).__name__)
        pack(model)
        assert set(map(type, model.layers)) == {LeanLayer}
        found = model(ids, use_cache=False, attention=PrefillAttention()).last_hidden_state
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, msg=kind)
    assert tuple(replaced) == LLAMA_LIKE


@pytest.mark.parametrize("name", ["smolvlm", "internvl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "rose"])
@torch.no_grad()
def test_a_packed_fine_tune_has_the_logits_of_its_folded_weights(
    name, model_on, tiny_model, scenes, tmp_path, pack
):
    model, settings = (tiny_model, TINY_ROSE) if name == "rose" else (model_on(name), {})
    folded = load(save_adapter(model, tmp_path, **settings))
    packed = load_model(resolve_model(tmp_path), fold=False).model
    carry_adapter(packed)
    pack(packed)
    assert not any(isinstance(module, torch.nn.Linear) for module in packed.modules())
    tree = tree_of(folded.processor, scenes[1])
    torch.testing.assert_close(run(packed, tree).logits, run(folded.model, tree).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "quick_gelu"])
@torch.no_grad()
def test_an_encoders_activation_is_fused_only_as_itself(activation, pack):
    config = hf.SiglipVisionConfig(hidden_size=8, intermediate_size=64, hidden_act=activation)
    mlp, inputs = hf.models.siglip.modeling_siglip.SiglipMLP(config), torch.linspace(-6, 6, 160).view(20, 8)
    expected = mlp(inputs)
    pack(mlp)
    assert isinstance(mlp.activation_fn, torch.nn.Identity) == (activation != "quick_gelu")
    torch.testing.assert_close(mlp(inputs), expected, atol=5e-6, rtol=0)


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
