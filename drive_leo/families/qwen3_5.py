"""Qwen3.5, in which three layers in four carry state by the gated delta rule, and have no attention."""

from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drive_leo.families.qwen2_5_vl import encoder_kind
from drive_leo.families.qwen3_vl import SHARED_3, Qwen3
from drive_leo.model.encoders import HALVES
from drive_leo.model.recurrence import Carrier, State
from drive_leo.progress import notify


def _delta_rule(
    layer: Any, filters: Tensor, inputs: Tensor, lengths: Tensor | None, state: State | None
) -> tuple[Tensor, State]:
    """A `recurrence.Rule`. The state is the convolution's last inputs, and the rule's own memory."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

    runs, tokens, _ = inputs.shape
    mixed, write, forget = inputs.split([layer.conv_dim, layer.num_v_heads, layer.num_v_heads], -1)
    back = layer.conv_kernel_size - 1
    tail, memory = state or (mixed.new_zeros(runs, back, layer.conv_dim), None)
    window = torch.cat([tail, mixed], 1)
    mixed = F.silu(F.conv1d(window.mT, filters, groups=layer.conv_dim)).mT
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    write = write.sigmoid()
    decay = -layer.A_log.float().exp() * F.softplus(forget.float() + layer.dt_bias)
    if lengths is None:
        tail = window[:, tokens:].clone()
    else:
        # Padding neither writes nor forgets, and the tail ends where the run does.
        real = (torch.arange(tokens, device=lengths.device) < lengths[:, None])[..., None]
        write, decay = write * real, decay * real
        last = lengths[:, None] + torch.arange(back, device=lengths.device)
        tail = window.take_along_dim(last[..., None], 1)
    stepwise = tokens == 1 and not torch.is_grad_enabled()
    rule = theirs.torch_recurrent_gated_delta_rule if stepwise else theirs.torch_chunk_gated_delta_rule
    # The rule means to work in fp32, which autocast would undo.
    with torch.autocast(inputs.device.type, enabled=False):
        output, memory = rule(
            query.unflatten(-1, (-1, layer.head_k_dim)),
            key.unflatten(-1, (-1, layer.head_k_dim)),
            value.unflatten(-1, (-1, layer.head_v_dim)),
            g=decay,
            beta=write,
            initial_state=memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            chunk_size=32 if tokens <= 96 else 64,
        )
    return output.flatten(2), (tail, memory)


class _OverTrees(nn.Module):
    """A gated delta layer's own parts, with the order of its tokens left to the tree."""

    def forward(self: Any, hidden_states: Tensor, *, attention: Carrier, **unused: Any) -> Tensor:
        hidden = hidden_states[0]
        inputs = torch.cat([part(hidden) for part in (self.in_proj_qkv, self.in_proj_b, self.in_proj_a)], -1)
        # The filters are fetched once, however many generations a rank's trees have, as ZeRO-3 needs.
        found = attention.carry(self.layer_idx, partial(_delta_rule, self, self.conv1d.weight), inputs)
        gate = self.in_proj_z(hidden)
        normed = self.norm(found.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        output: Tensor = self.out_proj(normed.reshape(1, len(hidden), -1))
        return output


@cache
def _mention_kernels(device: str) -> None:
    if device == "cuda" and not find_spec("fla"):
        notify(
            "note: Qwen3.5's fused kernels are not installed, so three layers in four run in plain PyTorch, "
            "which is slower; get them with `pip install flash-linear-attention`."
        )


class _Qwen35(Qwen3):
    def language_model(self, config: Any) -> Any:
        model = super().language_model(config)
        carriers = [layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")]
        for layer in carriers:
            # Still transformers' class, which it looks for when it initialises and loads weights.
            layer.__class__ = type(type(layer).__name__, (_OverTrees, type(layer)), {})
        return model

    def language_inputs(self, embeddings: Tensor, positions: Tensor, config: Any) -> dict[str, Any]:
        _mention_kernels(embeddings.device.type)
        masks = dict.fromkeys(config.layer_types)
        return super().language_inputs(embeddings, positions, config) | {"attention_mask": masks}


FAMILY = _Qwen35(
    name="qwen3_5",
    title="Qwen3.5",
    own_encoder=encoder_kind("Qwen3_5VisionModel", HALVES),
    language_models=("qwen3_5_text",),
    more_projections=("in_proj_qkv", "in_proj_z", "out_proj"),
    **SHARED_3,
)
