"""Counting the multiply-adds that a piece of work needs, two operations each. Recomputation is left out."""

from collections.abc import Sequence

from torch import nn

from drive_leo.model.leo import Leo


def _per_token(module: nn.Module, training: bool = False) -> float:
    """Forward; in training also back to the inputs, and to the weights that learn."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return sum(
        2.0 * each.weight.numel() * (2 + each.weight.requires_grad if training else 1) for each in layers
    )


def _tile(model: Leo, training: bool) -> float:
    total = _per_token(model.bridge, training) * model.config.token_grid**2
    for encoder in model.encoders:
        config, patches = encoder.backbone.config, encoder.patches**2
        everywhere = getattr(config, "global_attn_indexes", range(config.num_hidden_layers))
        seen = [
            patches if i in everywhere else config.window_size**2 for i in range(config.num_hidden_layers)
        ]
        total += patches * (_per_token(encoder) + 4 * config.hidden_size * sum(seen))
    return float(total)


def clip_operations(
    model: Leo, tiles: int, root: int, turns: Sequence[int], outputs: int, training: bool
) -> float:
    """One root, and turns of these lengths behind it, with logits for `outputs` tokens."""
    language, config = model.language_model, model.language_model.config
    pairs = root**2 / 2 + sum(length * (root + length / 2) for length in turns)
    attention = 4 * config.hidden_size * config.num_hidden_layers * pairs * (3 if training else 1)
    layers = (root + sum(turns)) * _per_token(language.model, training)
    return float(
        tiles * _tile(model, training) + layers + attention + outputs * _per_token(language.lm_head, training)
    )
