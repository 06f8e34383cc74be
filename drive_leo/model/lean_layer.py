"""A decoder layer in few calls, and an encoder's MLP in slices, for answering on a CPU.

Each layer's weights push the interpreter out of the processor's caches, so that in a decoding step the
small operations of transformers' own layer take almost as long as its products.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drive_leo.model.attention import Attention

LLAMA_LIKE = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer", "Qwen3VLTextDecoderLayer")
"""transformers' layers that compute just what LeanLayer does."""


_SLICE_ROWS = 240
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def gelu_tanh_(inputs: Tensor) -> Tensor:
    """In place, through a sigmoid, which PyTorch computes several times faster than a tanh."""
    slope = inputs.new_tensor(_GELU_SLOPE)
    for part in inputs.split(2**15 // inputs.shape[1] + 1):
        part.mul_(torch.addcmul(slope, part, part, value=0.044715 * _GELU_SLOPE).mul_(part).sigmoid_())
    return inputs


class SlicedMLP(nn.Module):
    """A few rows at a time, so that its wide middle stays in the cache and needs no fresh pages."""

    def __init__(self, first: nn.Module, activation: Callable[[Tensor], Tensor], second: nn.Module) -> None:
        super().__init__()
        self.first, self.activation, self.second = first, activation, second

    def forward(self, hidden: Tensor) -> Tensor:
        slices = hidden.flatten(0, -2).split(_SLICE_ROWS)
        outputs = torch.cat([self.second(self.activation(self.first(rows))) for rows in slices])
        return outputs.view(*hidden.shape[:-1], outputs.shape[1])


def _normalising(norm: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon, width = norm.weight.detach(), norm.variance_epsilon, len(norm.weight)
    if weight.dtype != torch.float32:
        return lambda hidden: F.rms_norm(hidden, (width,), weight, epsilon)
    # The same in four kernels, where PyTorch's takes seven.
    scaled, floor = weight * math.sqrt(width), weight.new_tensor(math.sqrt(epsilon * width))
    return lambda hidden: (hidden * scaled).div_(torch.linalg.vector_norm(hidden, 2, -1, True).hypot_(floor))


class LeanLayer(nn.Module):
    """`join` makes one module, with a `product`, of linear layers that take the same input."""

    def __init__(self, layer: Any, join: Callable[..., Any]) -> None:
        super().__init__()
        mixer, mlp = layer.self_attn, layer.mlp
        self.number, self.scale, self.width = mixer.layer_idx, mixer.scaling, mixer.head_dim
        self.heads = [each.out_features // self.width for each in (mixer.q_proj, mixer.k_proj)]
        self.norms = _normalising(layer.input_layernorm), _normalising(layer.post_attention_layernorm)
        head_norms = [mixer.q_norm, mixer.k_norm] if hasattr(mixer, "q_norm") else []
        self.head_norms = list(map(_normalising, head_norms))
        joined = [mixer.q_proj, mixer.k_proj, mixer.v_proj], [mixer.o_proj], [mlp.gate_proj, mlp.up_proj]
        self.linears = nn.ModuleList(join(*each) for each in (*joined, [mlp.down_proj]))
        # Plain functions, since finding and calling a module takes longer than most of the steps below.
        self.products: list[Any] = [each.product for each in self.linears]
        self.activation = mlp.act_fn.forward
        self.signs = layer.input_layernorm.weight.new_tensor([-1, 1]).repeat_interleave(self.width // 2)

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention: Attention,
        **unused: Any,
    ) -> Tensor:
        """[1, tokens, width], in and out."""
        query_key_value, output, gate_up, down = self.products
        projected = query_key_value(self.norms[0](hidden))
        heads = projected.view(1, hidden.shape[1], -1, self.width).transpose(1, 2)
        turning, value = heads.split_with_sizes([sum(self.heads), self.heads[1]], 1)
        if self.head_norms:
            parts = zip(self.head_norms, turning.split_with_sizes(self.heads, 1), strict=True)
            turning = torch.cat([norm(part) for norm, part in parts], 1)
        cos, sin = position_embeddings
        turned = (turning * cos).addcmul_(turning.roll(self.width // 2, -1), sin * self.signs)
        query, key = turned.split_with_sizes(self.heads, 1)
        found = attention.attend(self.number, query, key, value, self.scale)
        hidden = output(found.transpose(1, 2).flatten(2)).add_(hidden)
        gate, up = gate_up(self.norms[1](hidden)).chunk(2, -1)
        result: Tensor = down(self.activation(gate).mul_(up)).add_(hidden)
        return result
