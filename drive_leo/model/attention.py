"""One rule for training and decoding: a token sees its segment's ancestors, and its own segment so far.

Queries are [1, heads, tokens, width]; keys and values are [1, key heads, tokens, width].
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from drive_leo.inputs import moved
from drive_leo.model.recurrence import Rule, State, carry_down_trees
from drive_leo.spec import NO_PARENT

ATTENTION_NAME = "drive_leo_tree"
QUERY_BLOCK = 512
# cuDNN plans anew for each length, and ours changes with every step and token.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

KeysAndValues = dict[int, tuple[Tensor, Tensor]]


class Attention(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


def dispatch_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """What transformers' attention layers call. The rule arrives as the keyword `attention`."""
    attention: Attention = kwargs["attention"]
    # Under autocast, rotary embeddings can leave queries and keys in a wider type than values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    with sdpa_kernel(_WITHOUT_CUDNN) if query.is_cuda else nullcontext():
        output = attention.attend(module.layer_idx, query, key, value, scaling)
    return output.transpose(1, 2), None


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    if query.is_cuda and query.dtype == torch.float32:
        # Only kernels for half precision share key heads; this one would fall back to a whole matrix.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


@dataclass(frozen=True)
class _Block:
    """The next `length` queries. With no mask they are a plain causal run that sees only itself."""

    length: int
    keys: slice | Tensor
    mask: Tensor | None = None


class TreeAttention:
    """Attention over a row of trees, with no tokens × tokens mask.

    A root, which holds nearly all of the tokens, goes through the fused causal kernel unmasked. Turns go
    through the masked kernel a block at a time, against just the keys that the block can see.
    """

    def __init__(
        self, lengths: Sequence[int], parents: Sequence[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.lengths, self.parents = lengths, parents
        self.blocks: list[_Block] = []
        starts = [0, *accumulate(lengths)]
        roots = [segment for segment, parent in enumerate(parents) if parent == NO_PARENT]
        self.tree_lengths = [starts[after] - starts[root] for root, after in pairwise([*roots, len(parents)])]
        for root, after in pairwise([*roots, len(parents)]):
            local_parents = [parent - root for parent in parents[root + 1 : after]]
            if local_parents == list(range(len(local_parents))):
                self.blocks.append(_Block(starts[after] - starts[root], slice(starts[root], starts[after])))
                continue
            self.blocks.append(_Block(lengths[root], slice(starts[root], starts[root + 1])))
            sees = torch.eye(after - root, dtype=torch.bool)
            for segment, parent in enumerate(local_parents, 1):
                sees[segment] |= sees[parent]
            segments = torch.repeat_interleave(torch.tensor(lengths[root:after]))
            for first in range(lengths[root], len(segments), QUERY_BLOCK):
                queries = torch.arange(first, min(first + QUERY_BLOCK, len(segments)))
                seen = sees[segments[queries]]
                keys = seen.any(0)[segments[: queries[-1] + 1]].nonzero()[:, 0]
                visible = seen[:, segments[keys]] & (keys <= queries[:, None])
                mask = additive(moved(visible, device), dtype)
                self.blocks.append(_Block(len(queries), moved(keys + starts[root], device), mask))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        outputs = []
        for block, queries in zip(self.blocks, query.split([b.length for b in self.blocks], 2), strict=True):
            keys, values = key[:, :, block.keys], value[:, :, block.keys]
            if block.mask is None:
                outputs.append(_causal(queries, keys, values, scale))
            else:
                # CUDA's masked kernel does not share key heads.
                keys, values = keys.repeat_interleave(groups, 1), values.repeat_interleave(groups, 1)
                mask = block.mask.to(query.dtype)
                outputs.append(F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)

    def carry(self, layer: int, rule: Rule, inputs: Tensor) -> Tensor:
        return carry_down_trees(rule, inputs, self.lengths, self.parents)


class PrefillAttention:
    """Causal attention that keeps each layer's keys and values, or its state, for the questions to come."""

    def __init__(self) -> None:
        self.layers: KeysAndValues = {}
        self.states: dict[int, State] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.layers[layer] = key.contiguous(), value.contiguous()
        return _causal(query, key, value, scale)

    def carry(self, layer: int, rule: Rule, inputs: Tensor) -> Tensor:
        output, self.states[layer] = rule(inputs[None], None, None)
        return output[0]
