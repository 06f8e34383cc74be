"""Linear layers on a CPU, through oneDNN: as 1×1 convolutions in fp32, and with packed weights in bf16.

MKL repacks a weight matrix for every product, which for few rows costs more than the product. As the
image of a convolution, the matrix is read once, where it lies. Many rows take the image's place instead.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FEW_ROWS = 256
SMALLEST_WEIGHT = 2**18
"""Below this many elements, setting a convolution up costs more than it saves."""
INTEL_ROWS, INTEL_SMALLEST_WEIGHT = range(8, 65), 2**20
"""MKL is tuned for Intel's processors, where it loses only on a decoding step through a large layer."""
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


class _PackedLinear(nn.Module):
    """Holds its weights only in oneDNN's own layout, so it can neither learn nor be saved."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), None)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.packed.shape[0])
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), self.packed, self.bias, "none", [], "")


def pack_linears(model: nn.Module) -> None:
    """Pack the large layers' weights once, where PyTorch would for every product. For answering only."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        layer: Any = model.get_submodule(name)
        if layer.weight.numel() >= SMALLEST_WEIGHT:
            model.set_submodule(name, _PackedLinear(layer))


def _convolving_is_quicker(rows: int, weight_elements: int) -> bool:
    if "Intel" in torch.cpu.get_capabilities().get("cpu_name", ""):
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


class _QuickLinears(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (_linear if func is F.linear else func)(*args, **kwargs or {})


def quick_linears(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, this thread's linear layers that no gradient passes through take the quicker way."""
    available = (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    )
    return _QuickLinears() if available else nullcontext()
