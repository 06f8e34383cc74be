"""Linear layers on a CPU whose weights stay as they are, as oneDNN's 1×1 convolutions.

MKL repacks a weight matrix for every product, which for few rows costs more than the product. As the
image of a convolution, the matrix is read once, where it lies. Many rows take the image's place instead.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

FEW_ROWS = 256
SMALLEST_WEIGHT = 2**18
"""Below this many elements, setting a convolution up costs more than it saves."""
INTEL_ROWS, INTEL_SMALLEST_WEIGHT = range(8, 65), 2**20
"""MKL is tuned for Intel's processors, where it loses only on a decoding step through a large layer."""
FEWEST_KEYS, QUERY_SLICE = 512, 256
"""Attention over this many keys is worth taking apart, into slices whose scores stay in the cache."""
_VECTOR_WIDTH = 8


def _convolve(pixels: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """[pixels, channels] and [filters, channels] → [pixels, filters]."""
    image = pixels[None, None].permute(0, 3, 1, 2)
    return torch.mkldnn_convolution(image, filters[:, :, None, None], bias, (0, 0), (1, 1), (1, 1), 1)[
        0, :, 0
    ].T


def linear_by_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, in fp32."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > FEW_ROWS:
        outputs = _convolve(rows, weight, bias)
    else:
        outputs = _convolve(weight, F.pad(rows, (0, 0, 0, -len(rows) % _VECTOR_WIDTH))).T[: len(rows)]
        outputs = outputs if bias is None else outputs + bias
    return outputs.contiguous().view(*inputs.shape[:-1], -1)


@cache
def can_pack_bf16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _on_intel() -> bool:
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _convolving_is_quicker(rows: int, weight_elements: int) -> bool:
    if _on_intel():
        return rows in INTEL_ROWS and weight_elements >= INTEL_SMALLEST_WEIGHT
    return rows > 1 and weight_elements >= SMALLEST_WEIGHT


def quick_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    learning = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
    if input.dtype == weight.dtype == torch.bfloat16 and not (learning or can_pack_bf16()):
        # The same sums as bf16 instructions make, which PyTorch would emulate a hundred times slower.
        return quick_linear(input.float(), weight.float(), None if bias is None else bias.float()).bfloat16()
    helps = (
        not (learning or torch.compiler.is_compiling())
        and input.dtype == weight.dtype == torch.float32
        and _convolving_is_quicker(input.shape[:-1].numel(), weight.numel())
    )
    return (linear_by_convolution if helps else F.linear)(input, weight, bias)


def _addmm(term: Tensor, rows: Tensor, weight: Tensor, **named: Any) -> Tensor:
    learning = torch.is_grad_enabled() and any(each.requires_grad for each in (term, rows, weight))
    if rows.dtype == weight.dtype == torch.bfloat16 and not (named or learning or can_pack_bf16()):
        return torch.addmm(term.float(), rows.float(), weight.float()).bfloat16()
    return torch.addmm(term, rows, weight, **named)


def attention_by_products(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """SDPA, as plain products. Its own kernel calls MKL, which leaves AMD's bf16 instructions unused."""
    output = query.new_empty(*query.shape[:-1], value.shape[-1])
    query, key, value = (each.contiguous() for each in (query * scale, key, value))
    biases = None if bias is None else bias.expand(*query.shape[:-1], -1)
    for head in product(range(query.shape[0]), range(query.shape[1])):
        keys, values = key[head].T, value[head]
        for start in range(0, query.shape[2], QUERY_SLICE):
            part = (*head, slice(start, start + QUERY_SLICE))
            scores = query[part] @ keys
            output[part] = (scores if biases is None else scores.add_(biases[part])).softmax(-1) @ values
    return output


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Only an encoder's goes by products: a language model's is causal, or gives its mask unnamed."""
    bias, scale = named.get("attn_mask"), named.get("scale") or query.shape[-1] ** -0.5
    helps = (
        query.dtype == key.dtype == value.dtype == torch.bfloat16
        and not (rest or any(named.get(name) for name in ("is_causal", "dropout_p", "enable_gqa")))
        and (bias is None or bias.is_floating_point())
        and query.ndim == 4
        and key.shape[2] >= FEWEST_KEYS
        and not any(each is not None and each.requires_grad for each in (query, key, value, bias))
        and can_pack_bf16()
        and not _on_intel()
    )
    if helps:
        return attention_by_products(query, key, value, bias, scale)
    return F.scaled_dot_product_attention(query, key, value, *rest, **named)


_QUICKER: dict[Callable[..., Any], Callable[..., Any]] = {
    F.linear: quick_linear,
    torch.addmm: _addmm,
    F.scaled_dot_product_attention: _attention,
}


class _QuickLinears(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _QUICKER.get(func, func)(*args, **kwargs or {})


def quick_linears(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, this thread's linear layers that no gradient passes through take the quicker way."""
    available = (
        device.type == "cpu"
        and has_wide_vectors()
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    )
    return _QuickLinears() if available else nullcontext()
