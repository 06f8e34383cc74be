"""A frozen model's large layers, packed once in 16 bits, for answering on a CPU.

A decoding step reads every weight, so half of the bytes take about half of the time. In fp32, FBGEMM widens
each weight as it reads it, so the arithmetic is as exact as before. A matrix whose values need more than 16
bits, as those that were trained in fp32 do, stays as it is.
"""

import ctypes
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drive_leo.model.cpu_linear import has_wide_vectors, quick_linear
from drive_leo.model.lean_layer import LLAMA_LIKE, LeanLayer, SlicedMLP, gelu_tanh_

SMALLEST_PACKED = 2**18
FREE_ROWS = 6
_LEAST_RANGE = 2**-6
"""A matrix whose largest weight is below this has too many that fp16 would round."""
_MOST_PACKERS, _PART_ELEMENTS = 8, 2**23
_GELUS = {"GELUTanh": "tanh", "GELUActivation": "none"}
_PLAIN_MLPS = ("SmolVLMVisionMLP", "InternVLVisionMLP", "SiglipMLP", "CLIPMLP")
"""transformers' encoders' that are `fc1`, `activation_fn` and `fc2`."""

_packer = threading.local()

Product = Callable[[Tensor], Tensor]


def can_pack_fp16() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and has_wide_vectors()


def narrowed(weight: Tensor) -> Tensor:
    """A large matrix in 16 bits, if that changes none of its values. Anything else in fp32."""
    if weight.ndim != 2 or weight.numel() < SMALLEST_PACKED:
        return weight.float()
    if weight.element_size() == 2:
        return weight
    weight = weight.float()
    used_bits = int(np.bitwise_or.reduce(weight.numpy().view(np.uint32), axis=None))
    if used_bits % 2**16 == 0:
        return weight.bfloat16()
    return weight.half() if used_bits % 2**13 == 0 and weight.half().float().equal(weight) else weight


def _fits_fp16(weight: Tensor) -> bool:
    """fp16 holds every bf16 value but the huge, and those below 2⁻¹⁷, which it moves by 2⁻²⁵ at most."""
    if weight.element_size() != 2:
        return False
    least, most = map(float, weight.aminmax())
    return _LEAST_RANGE <= max(-least, most) <= torch.finfo(torch.float16).max


def _by_onednn(weight: Tensor, bias: Tensor | None, gelu: str = "") -> Product:
    """`gelu` is the approximation of a GELU that is applied while the outputs are still in the cache."""
    packed, then = torch.ops.mkldnn._reorder_linear_weight(weight, None), "gelu" if gelu else "none"
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs.contiguous(), packed, bias, then, [], gelu)


def _widened(part: Tensor) -> Tensor:
    """In this thread's one buffer, which ends with it. Fresh pages would cost more than the copy."""
    buffer: Tensor = vars(_packer).setdefault("buffer", torch.empty(0, dtype=torch.float32))
    return buffer.resize_(part.shape).copy_(part)


def _by_fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    """It packs from fp32, so a large matrix goes in parts, and is never all widened at once."""
    parts = weight.split(max(1, _PART_ELEMENTS // weight.shape[1]))
    biases = [None] * len(parts) if bias is None else bias.split(len(parts[0]))
    pack, multiply = torch.ops.quantized.linear_prepack_fp16, torch.ops.quantized.linear_dynamic_fp16.default
    packed = [pack(_widened(part), each) for part, each in zip(parts, biases, strict=True)]
    if len(packed) == 1:
        return lambda inputs: multiply(inputs, packed[0])
    return lambda inputs: torch.cat([multiply(inputs, part) for part in packed], -1)


def _adapter(layers: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """The `down` and `up` that a fine-tune's layers carry beside their weights, as those of one layer."""
    if not any(hasattr(layer, "down") for layer in layers):
        return None
    downs = [getattr(layer, "down", layer.weight[:0]) for layer in layers]
    ups = [getattr(layer, "up", layer.weight[:, :0]).float() for layer in layers]
    return torch.cat(downs).float(), torch.block_diag(*ups)


def _in_bf16(weight: Tensor, bias: Tensor | None, adapter: Sequence[Tensor] | None, gelu: str) -> Product:
    """An adapter is further columns of the one product. Added to its rounded outputs, most would be lost."""
    if not adapter:
        return _by_onednn(weight, bias, gelu)
    down, up = (each.to(weight.dtype) for each in adapter)
    first, second = _by_onednn(down, None), _by_onednn(torch.cat([weight, up], 1), bias, gelu)
    return lambda inputs: second(torch.cat([inputs, first(inputs)], -1))


def _in_fp32(product: Product, adapter: Sequence[Tensor] | None) -> Product:
    if not adapter:
        return product
    down, up = (each.T.contiguous() for each in adapter)
    return lambda inputs: product(inputs).add_(inputs @ down @ up)


class _PackedLinear(nn.Module):
    """Layers of one input, side by side. In a kernel's own layout, they can neither learn nor be saved."""

    def __init__(self, *layers: nn.Linear, dtype: torch.dtype, gelu: str = "") -> None:
        super().__init__()
        weight = (torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight).detach()
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).detach()
        self.width = len(weight)
        self.in_fp16 = dtype == torch.float32 and _fits_fp16(weight := narrowed(weight))
        if dtype != torch.float32:
            self.product = _in_bf16(weight, bias, _adapter(layers), gelu)
        elif self.in_fp16:
            self.product = _in_fp32(_by_fbgemm(weight, bias), _adapter(layers))
        else:
            self.product = _in_fp32(partial(quick_linear, weight=weight.float(), bias=bias), _adapter(layers))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product(inputs) if inputs.numel() else inputs.new_empty(*inputs.shape[:-1], self.width)


class _NarrowEmbedding(nn.Module):
    """Rows are widened as they are looked up."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = table.detach()

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.table).float()


def is_packed(model: nn.Module) -> bool:
    return any(isinstance(module, _PackedLinear) for module in model.modules())


def free_rows(model: nn.Module) -> int:
    """How many rows go through it in about the time that it takes to read its weights."""
    layers = [module.in_fp16 for module in model.modules() if isinstance(module, _PackedLinear)]
    return FREE_ROWS if 2 * sum(layers) > len(layers) else 1


def _is_large(layer: Any) -> bool:
    plain = type(layer) is nn.Linear or (isinstance(layer, nn.Linear) and hasattr(layer, "down"))
    return plain and layer.weight.numel() >= SMALLEST_PACKED


def _give_back_freed_memory() -> None:
    """glibc keeps what the loading threads allocated for those threads, so packed weights can't reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _packed_mlp(mlp: Any, dtype: torch.dtype) -> nn.Module:
    gelu, join = _GELUS.get(type(mlp.activation_fn).__name__, ""), partial(_PackedLinear, dtype=dtype)
    if dtype == torch.float32:
        return SlicedMLP(join(mlp.fc1), gelu_tanh_ if gelu == "tanh" else mlp.activation_fn, join(mlp.fc2))
    return nn.Sequential(
        join(mlp.fc1, gelu=gelu), nn.Identity() if gelu else mlp.activation_fn, join(mlp.fc2)
    )


def _packings(
    model: nn.Module, dtype: torch.dtype
) -> Iterator[tuple[nn.Module, str, Callable[[Any], nn.Module]]]:
    """Each layer to be replaced, by its parent and name, so that nothing holds it once it has been."""
    join = partial(_PackedLinear, dtype=dtype)
    children: list[tuple[str, Any]] = list(model.named_children())
    for name, child in children:
        if type(child).__name__ in LLAMA_LIKE and _is_large(child.self_attn.q_proj):
            yield model, name, partial(LeanLayer, join=join)
        elif type(child).__name__ in _PLAIN_MLPS and _is_large(child.fc1):
            yield model, name, partial(_packed_mlp, dtype=dtype)
        elif _is_large(child):
            yield model, name, join
        elif name == "embed_tokens" and type(child) is nn.Embedding and child.weight.dtype != dtype:
            yield model, name, lambda embedding: _NarrowEmbedding(embedding.weight)
        else:
            yield from _packings(child, dtype)


def pack_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """Pack the large layers' weights once, for answering only. All else that was `narrowed` is widened."""

    def pack(number: int, parent: nn.Module, name: str, packed: Callable[[Any], nn.Module]) -> None:
        setattr(parent, name, packed(getattr(parent, name)))
        if number % 4 == 0:  # More often, each layer's scratch memory would be fresh pages.
            _give_back_freed_memory()

    packings = [(number, *each) for number, each in enumerate(_packings(model, dtype))]
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_PACKERS)) as pool:
        for work in [pool.submit(pack, *each) for each in packings]:
            work.result()
    _give_back_freed_memory()
    if dtype == torch.float32:
        model.float()
