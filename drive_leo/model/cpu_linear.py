"""Linear layers on a CPU, through oneDNN: as 1×1 convolutions in fp32, and with packed weights in bf16.

MKL repacks a weight matrix for every product, which for few rows costs more than the product. As the
image of a convolution, the matrix is read once, where it lies. Many rows take the image's place instead.
"""

import ctypes
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from drive_leo.model.lean_layer import LLAMA_LIKE, LeanLayer

FEW_ROWS = 256
SMALLEST_WEIGHT = 2**18
"""Below this many elements, setting a convolution up costs more than it saves."""
INTEL_ROWS, INTEL_SMALLEST_WEIGHT = range(8, 65), 2**20
"""MKL is tuned for Intel's processors, where it loses only on a decoding step through a large layer."""
FEWEST_KEYS, QUERY_SLICE = 512, 256
"""Attention over this many keys is worth taking apart, into slices whose scores stay in the cache."""
_VECTOR_WIDTH = 8
_GELUS = {"GELUTanh": "tanh", "GELUActivation": "none"}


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


def _adapter(layers: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """The `down` and `up` that a fine-tune's layers carry beside their weights, as those of one layer."""
    if not any(hasattr(layer, "down") for layer in layers):
        return None
    downs = [getattr(layer, "down", layer.weight[:0]) for layer in layers]
    ups = [getattr(layer, "up", layer.weight[:, :0]) for layer in layers]
    return torch.cat(downs), torch.block_diag(*ups)


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), None)


def _product(inputs: Tensor, packed: Tensor, bias: Tensor | None = None, gelu: str = "") -> Tensor:
    then = "gelu" if gelu else "none"
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, then, [], gelu)


class _PackedLinear(nn.Module):
    """Layers of one input, side by side. In oneDNN's own layout, they can neither learn nor be saved.

    `gelu` is the approximation of a GELU that is applied while the outputs are still in the cache.
    """

    def __init__(self, *layers: nn.Linear, gelu: str = "") -> None:
        super().__init__()
        weights = [layer.weight for layer in layers]
        self.packed, self.gelu = _packed(torch.cat(weights) if layers[1:] else weights[0]), gelu
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
        self.adapter = list(map(_packed, _adapter(layers) or ()))

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.packed.shape[0])
        inputs = inputs.contiguous()
        outputs = _product(inputs, self.packed, self.bias, self.gelu)
        if self.adapter:
            outputs += _product(_product(inputs, self.adapter[0]), self.adapter[1])
        return outputs


def is_packed(model: nn.Module) -> bool:
    return any(isinstance(module, _PackedLinear) for module in model.modules())


def _is_large(layer: Any) -> bool:
    plain = type(layer) is nn.Linear or (isinstance(layer, nn.Linear) and hasattr(layer, "down"))
    return plain and layer.weight.numel() >= SMALLEST_WEIGHT


def _give_back_freed_memory() -> None:
    """glibc keeps what the loading threads allocated for those threads, so packed weights can't reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def pack_linears(model: nn.Module) -> None:
    """Pack the large layers' weights once, where PyTorch would for every product. For answering only."""
    gelu = _GELUS.get(type(getattr(model, "activation_fn", None)).__name__)
    if gelu and _is_large(first := getattr(model, "fc1", None)):
        model.fc1, model.activation_fn = _PackedLinear(first, gelu=gelu), nn.Identity()  # type: ignore[arg-type]
    # By name, so that each layer's own weights are freed before the next is packed.
    for name in [name for name, _ in model.named_children()]:
        child: Any = getattr(model, name)
        if type(child).__name__ in LLAMA_LIKE and _is_large(child.self_attn.q_proj):
            setattr(model, name, LeanLayer(child, _PackedLinear))
        elif _is_large(child):
            setattr(model, name, _PackedLinear(child))
        else:
            pack_linears(child)
            continue
        del child
        _give_back_freed_memory()


def _on_intel() -> bool:
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _convolving_is_quicker(rows: int, weight_elements: int) -> bool:
    if _on_intel():
        return rows in INTEL_ROWS and weight_elements >= INTEL_SMALLEST_WEIGHT
    return rows > 1 and weight_elements >= SMALLEST_WEIGHT


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    learning = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
    if input.dtype == weight.dtype == torch.bfloat16 and not (learning or can_pack_bf16()):
        # The same sums as bf16 instructions make, which PyTorch would emulate a hundred times slower.
        return _linear(input.float(), weight.float(), None if bias is None else bias.float()).bfloat16()
    helps = (
        not (learning or torch.compiler.is_compiling())
        and input.dtype == weight.dtype == torch.float32
        and _convolving_is_quicker(input.shape[:-1].numel(), weight.numel())
    )
    return (linear_by_convolution if helps else F.linear)(input, weight, bias)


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
    F.linear: _linear,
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


def quick_linears(device: torch.device, dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
    """Within it, this thread's linear layers that no gradient passes through take the quicker way.

    A decoding step gives its `dtype`: bf16 has no quicker way, and looking at every call takes time.
    """
    available = (
        device.type == "cpu"
        and not (dtype == torch.bfloat16 and can_pack_bf16())
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    )
    return _QuickLinears() if available else nullcontext()
