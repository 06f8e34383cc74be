"""SAM's attention without its tokens × tokens position bias, on transformers' own weights.

The bias of query q and the key at row y and column x is rows[q, y] + columns[q, x].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.sam.modeling_sam import SamMLPBlock, SamVisionAttention

BIAS_ELEMENTS = 2**21
"""How much of the bias exists at once on a CPU: little enough to stay in its cache."""
BAND_TOKENS = 1024
"""How much of a tile a CPU works on at once. Larger buffers would come from the system anew each time."""


def in_bands(work: Callable[[Tensor], Tensor], grid: Tensor, window: int) -> Tensor:
    """Apply what stays within windows to [tiles, height, width, channels], some rows of windows at a time."""
    height, width = grid.shape[1:3]
    if not grid.is_cpu or height * width <= BAND_TOKENS:
        return work(grid)
    rows = max(1, BAND_TOKENS // (width * window)) * window
    return torch.cat([work(band) for band in grid.split(rows, 1)], 1)


def attend_in_slices(query: Tensor, key: Tensor, value: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Build the bias a few heads or queries at a time. All are [windows × heads, tokens, ·]."""
    heads, tokens, _ = query.shape
    head_step = max(1, BIAS_ELEMENTS // tokens**2)
    query_step = max(1, BIAS_ELEMENTS // tokens)
    output = torch.empty_like(query)
    for head in range(0, heads, head_step):
        some = slice(head, head + head_step)
        for start in range(0, tokens, query_step):
            part = (some, slice(start, start + query_step))
            bias = (rows[part][..., :, None] + columns[part][..., None, :]).flatten(-2)
            output[part] = F.scaled_dot_product_attention(
                query[part][None], key[some][None], value[some][None], attn_mask=bias[None]
            )[0]
    return output


def attend_without_bias(query: Tensor, key: Tensor, value: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Put the bias inside the dot product, by one-hot rows and columns, so that fused kernels apply."""
    heads, _, width = query.shape
    side = rows.shape[-1]
    identity = torch.eye(side, dtype=key.dtype, device=key.device)
    one_hot = torch.cat([identity.repeat_interleave(side, 0), identity.repeat(side, 1)], -1)
    query = torch.cat([query * width**-0.5, rows, columns], -1)
    key = torch.cat([key, one_hot.expand(heads, -1, -1)], -1)
    # FlashAttention wants one width for all three, and a multiple of eight.
    padded_width = -(-query.shape[-1] // 8) * 8
    query, key, value = (F.pad(x, (0, padded_width - x.shape[-1]))[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, scale=1.0)[0, ..., :width]


class LeanSamAttention(SamVisionAttention):
    """Cuts its own windows, after the projections, so that padding costs no matrix multiplies."""

    def __init__(self, config: Any, window_size: int) -> None:
        super().__init__(config, window_size)
        self.window_size = window_size

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        return in_bands(self._attend, hidden_states, self.window_size or hidden_states.shape[1]), None

    def _attend(self, hidden_states: Tensor) -> Tensor:
        batch, height, size, width = hidden_states.shape
        side = self.window_size or size
        down, across = -(-height // side), -(-size // side)
        heads = self.num_attention_heads
        projected = self.qkv(hidden_states)
        if down * side > height or across * side > size:
            # SAM pads with zeros before the projection, which leaves the projection's bias there.
            padding = self.qkv(hidden_states.new_zeros(1, width))
            padded = padding.repeat(batch, down * side, across * side, 1)
            padded[:, :height, :size] = projected
            projected = padded
        query, key, value = (
            projected.view(batch, down, side, across, side, 3, heads, -1)
            .permute(5, 0, 1, 3, 6, 2, 4, 7)
            .reshape(3, -1, side * side, width // heads)
            .contiguous()
        )
        del projected
        grid = query.unflatten(1, (side, side))
        rows = torch.einsum("byxc,ykc->byxk", grid, self.get_rel_pos(side, side, self.rel_pos_h))
        columns = torch.einsum("byxc,xkc->byxk", grid, self.get_rel_pos(side, side, self.rel_pos_w))
        attend = attend_without_bias if query.is_cuda else attend_in_slices
        output = (
            attend(query, key, value, rows.flatten(1, 2), columns.flatten(1, 2))
            .reshape(batch, down, across, heads, side, side, -1)
            .permute(0, 1, 4, 2, 5, 3, 6)
            .reshape(batch, down * side, across * side, width)
        )
        return self.proj(output[:, :height, :size].contiguous())


class BandedSamMlp(SamMLPBlock):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return in_bands(super().forward, hidden_states, 1)


def _channels_innermost(module: Any, inputs: Any, patches: Tensor) -> Tensor:
    """The patches' layout passes down the residual stream, where every norm would have to transpose it."""
    return patches.contiguous()


def use_lean_attention(sam: Any) -> None:
    """Swap the attention and MLPs of a SamVisionModel that has yet to load its weights; their names stay."""
    sam.vision_encoder.patch_embed.register_forward_hook(_channels_innermost)
    for layer in sam.vision_encoder.layers:
        dtype = layer.attn.qkv.weight.dtype
        layer.attn = LeanSamAttention(sam.config, layer.window_size).to(dtype)
        layer.mlp = BandedSamMlp(sam.config).to(dtype)
        layer.window_size = 0
