"""Weights that are packed in 16 bits give what they gave, and what was trained is never rounded."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.checkpoints.sources import read_base, read_for_packing
from drive_leo.inference.loading import load_engine
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.model import cpu_linear, packing
from drive_leo.model.attention import PrefillAttention
from drive_leo.model.lean_layer import LLAMA_LIKE, LeanLayer, SlicedMLP
from tests import tiny
from tests.model.helpers import TINY_ROSE, load, run, save_adapter, stir, tree_of

pytestmark = pytest.mark.skipif(not packing.can_pack_fp16(), reason="FBGEMM needs AVX2")
QUESTIONS = ["Is it red?", "How many cars are there on the road ahead?"]


@pytest.fixture(autouse=True)
def even_tiny_layers(monkeypatch):
    monkeypatch.setattr(packing, "SMALLEST_PACKED", 0)
    monkeypatch.setattr(packing, "_PART_ELEMENTS", 1500)


def as_published(model, folder, stored=torch.float32):
    """A copy of a model's base with bf16's values, in a file of either dtype."""
    base = shutil.copytree(resolve_model(model).spec.base, folder)
    for path in base.glob("*.safetensors"):
        weights = {name: value.bfloat16().to(stored).clone() for name, value in load_file(path).items()}
        save_file(weights, path, {"format": "pt"})
    return str(base)


def in_fp16(model):
    return [each.in_fp16 for each in model.modules() if hasattr(each, "in_fp16")]


def test_a_matrix_is_narrowed_only_if_every_value_fits():
    weight = torch.randn(40, 40)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        values = weight.to(dtype).float()
        assert packing.narrowed(values).dtype == dtype
        assert packing.narrowed(values).float().equal(values)
        values[-1, -1] = 1 + 2**-23
        assert packing.narrowed(values).dtype == torch.float32


@pytest.mark.parametrize(("size", "halved"), [(1, True), (1e-6, False), (1e6, False)])
def test_values_beyond_the_range_of_fp16_stay_in_fp32(size, halved):
    model, inputs = torch.nn.Sequential(torch.nn.Linear(40, 30, bias=False)), torch.randn(3, 40)
    model.requires_grad_(False)[0].weight.copy_((size * torch.randn(30, 40)).bfloat16())
    expected = model(inputs)
    packing.pack_linears(model, torch.float32)
    assert in_fp16(model) == [halved]
    torch.testing.assert_close(model(inputs), expected, atol=1e-5 * size, rtol=0)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists what is mapped")
def test_weights_that_are_read_for_packing_leave_no_file_and_no_fp32_copy_in_memory(tiny_model, tmp_path):
    base = as_published(tiny_model, tmp_path / "base")
    with read_for_packing():
        found = read_base(base, torch.float32).language
    assert base not in Path("/proc/self/maps").read_text()
    assert {each.dtype for each in found.values() if each.ndim == 2} == {torch.bfloat16}
    expected = read_base(base, torch.float32).language
    assert base in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", ["smolvlm", "internvl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "rose"])
def test_a_fine_tune_on_16_bit_weights_answers_as_its_folded_fp32_weights_do(
    name, model_on, tiny_model, scenes, tmp_path
):
    model, settings = (tiny_model, TINY_ROSE) if name == "rose" else (model_on(name), {})
    base = as_published(model, tmp_path / "base", torch.float32 if name == "smolvlm" else torch.bfloat16)
    folder = save_adapter(model, tmp_path / "run", base=base, **settings)
    packed, folded = load_engine(folder, device="cpu"), SceneEngine(load(folder), "folded")
    assert all(in_fp16(packed.model.language_model))
    assert not any(in_fp16(packed.model.bridge))
    assert not any(isinstance(module, torch.nn.Linear) for module in packed.model.modules())
    assert packed.describe() | {"model": ""} == folded.describe() | {"model": ""}
    tree = tree_of(folded.processor, scenes[1])
    with torch.no_grad():
        found, expected = (run(each.model, tree).logits for each in (packed, folded))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    for frames, questions in ((scenes[0].frames, QUESTIONS), ((), QUESTIONS[1:])):
        found, expected = (each.answer(each.encode(frames), questions) for each in (packed, folded))
        assert [each.ids for each in found] == [each.ids for each in expected]


def test_a_packed_encoder_finds_the_features_that_a_plain_one_stored(tiny_model, scenes, tmp_path):
    settings = {"base": as_published(tiny_model, tmp_path / "base"), "feature_cache": str(tmp_path / "cache")}
    SceneEngine(load(tiny_model, **settings), "plain").encode(scenes[0].frames)
    packed, encoded = load_engine(tiny_model, device="cpu", settings=settings), []
    for encoder in packed.model.encoders:
        encoder.register_forward_hook(lambda *_: encoded.append(1))
    packed.encode(scenes[0].frames)
    assert any(in_fp16(packed.model.encoders))
    assert not encoded


@pytest.mark.parametrize("packed", [False, True])
def test_in_bf16_a_young_adapters_term_is_not_rounded_away(packed, tiny_model, tmp_path, monkeypatch):
    def by_the_same_sums(weight, bias, gelu=""):
        return lambda inputs: cpu_linear.quick_linear(inputs, weight, bias)

    folder, place = save_adapter(tiny_model, tmp_path, size=3e-5), "language_model.model.layers.0.mlp.up_proj"
    layer = load_model(resolve_model(folder), torch.bfloat16, carry=True).model.get_submodule(place)
    inputs = torch.randn(4000, layer.in_features).bfloat16()
    term = (inputs.float() @ layer.down.float().T @ layer.up.float().T).flatten()
    plain = cpu_linear.quick_linear(inputs, layer.weight)
    if not cpu_linear.can_pack_bf16():
        monkeypatch.setattr(packing, "_by_onednn", by_the_same_sums)
    if packed:
        layer = packing._PackedLinear(layer, dtype=torch.bfloat16)
    else:
        monkeypatch.setattr(cpu_linear, "can_pack_bf16", lambda: False)
        layer = load_engine(folder, device="cpu", dtype="bf16").model.get_submodule(place)
    with cpu_linear.quick_linears(inputs.device):
        outputs = layer(inputs), plain + term.view_as(plain).bfloat16()
    ours, rounded_twice = (float((each - plain).float().flatten() @ term / (term @ term)) for each in outputs)
    assert rounded_twice < 0.5
    assert ours == pytest.approx(1, abs=0.15)


@pytest.mark.skipif(not cpu_linear.can_pack_bf16(), reason="oneDNN has no bf16 on this processor")
def test_packed_bf16_follows_fp32(tiny_model, scenes, tmp_path):
    folder = save_adapter(tiny_model, tmp_path)
    engines = [load_engine(folder, device="cpu", dtype=dtype) for dtype in ("bf16", "fp32")]
    found, expected = (each.log_prob(each.encode(scenes[0].frames), ["Why?"], ["No"]) for each in engines)
    assert found == pytest.approx(expected, abs=0.5)


@torch.no_grad()
def test_a_lean_layer_equals_each_layer_of_transformers_that_it_replaces():
    replaced = []
    for kind in ("llama", "qwen2", "qwen3", "qwen3_vl_text"):
        shape = tiny.language_shape(kind, range(50)) | {"rms_norm_eps": 0.1, "pad_token_id": 0}
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(**shape)).eval()
        stir(model)
        ids = torch.arange(21)[None]
        expected = model(ids, use_cache=False).last_hidden_state
        replaced.append(type(model.layers[0]).__name__)
        packing.pack_linears(model.requires_grad_(False), torch.float32)
        assert set(map(type, model.layers)) == {LeanLayer}
        found = model(ids, use_cache=False, attention=PrefillAttention()).last_hidden_state
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, msg=kind)
    assert tuple(replaced) == LLAMA_LIKE


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "quick_gelu"])
@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_an_encoders_mlp_keeps_its_own_activation(activation, fused):
    """oneDNN packs fp32 weights too, in which a mistake in the bf16 path cannot hide behind rounding."""
    config = hf.SiglipVisionConfig(hidden_size=8, intermediate_size=512, hidden_act=activation)
    model = torch.nn.Sequential(hf.models.siglip.modeling_siglip.SiglipMLP(config)).requires_grad_(False)
    expected = model(inputs := 4 * torch.randn(2, 300, 8))
    packing.pack_linears(model, torch.bfloat16 if fused else torch.float32)
    assert isinstance(model[0], torch.nn.Sequential if fused else SlicedMLP)
    torch.testing.assert_close(model(inputs), expected, atol=1e-5, rtol=0)
