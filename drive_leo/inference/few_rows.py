"""Linear layers on a CPU, for the few rows of a decoding step.

MKL repacks a weight matrix for every product, which for few rows costs more than the product. Given to oneDNN
as the image of a 1×1 convolution, with the rows as its filters, the matrix is read once, where it lies.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

FEW_ROWS = range(2, 65)
_VECTOR_WIDTH = 8


def linear_by_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, in fp32."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    filters = F.pad(rows, (0, 0, 0, -len(rows) % _VECTOR_WIDTH))[:, :, None, None]
    image = weight[None, None].permute(0, 3, 1, 2)
    product = torch.mkldnn_convolution(image, filters, None, (0, 0), (1, 1), (1, 1), 1)
    outputs = product[0, : len(rows), 0].contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)


class _LinearByConvolution(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (linear_by_convolution if func is F.linear else func)(*args, **kwargs or {})


def tuned_for(rows: Tensor) -> AbstractContextManager[Any]:
    """Within it, this thread's linear layers take the quicker way for that many rows, where there is one."""
    # The gain has been measured on x86 alone.
    helps = (
        rows.is_cpu
        and rows.dtype == torch.float32
        and len(rows) in FEW_ROWS
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    )
    return _LinearByConvolution() if helps else nullcontext()
