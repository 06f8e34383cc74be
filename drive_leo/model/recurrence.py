"""The tree's one rule, for layers that carry state: a segment starts from its parent's state.

Attention's masks mean nothing to such a layer, which would otherwise carry one question into the next.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from drive_leo.inputs import moved
from drive_leo.spec import NO_PARENT

State = tuple[Tensor, ...]
"""What a layer remembers. Each part has a row for each run of tokens."""
Rule = Callable[[Tensor, Tensor | None, State | None], tuple[Tensor, State]]
"""Inputs [runs, tokens, width], their lengths if they are padded, and their state → outputs and new state."""


class Carrier(Protocol):
    def carry(self, layer: int, rule: Rule, inputs: Tensor) -> Tensor:
        """Run a row's [tokens, width] through the rule, each token after the ones that it may see."""


def advance(rule: Rule, runs: Sequence[Tensor], starts: Sequence[State]) -> tuple[list[Tensor], list[State]]:
    """Take independent runs on from their states. Those of like length go together, so padding is small."""
    outputs, ends = list(runs), list(starts)
    classes: dict[int, list[int]] = {}
    for index, run in enumerate(runs):
        classes.setdefault(0 if len(run) == 1 else max(6, len(run).bit_length()), []).append(index)
    for members in classes.values():
        lengths = [len(runs[index]) for index in members]
        inputs = pad_sequence([runs[index] for index in members], batch_first=True)
        uneven = moved(torch.tensor(lengths), inputs.device) if len(set(lengths)) > 1 else None
        start = tuple(torch.cat(parts) for parts in zip(*(starts[index] for index in members), strict=True))
        output, end = rule(inputs, uneven, start)
        states = zip(*(part.split(1) for part in end), strict=True)
        for index, length, rows, state in zip(members, lengths, output, states, strict=True):
            outputs[index], ends[index] = rows[:length], state
    return outputs, ends


def carry_down_trees(rule: Rule, inputs: Tensor, lengths: Sequence[int], parents: Sequence[int]) -> Tensor:
    """Each root, and then each generation of turns."""
    segments = list(inputs.split(list(lengths)))
    states: dict[int, State] = {}
    for root in (index for index, parent in enumerate(parents) if parent == NO_PARENT):
        output, states[root] = rule(segments[root][None], None, None)
        segments[root] = output[0]
    while generation := [index for index, parent in enumerate(parents) if parent in states]:
        outputs, ends = advance(
            rule, [segments[index] for index in generation], [states[parents[index]] for index in generation]
        )
        states = dict(zip(generation, ends, strict=True))
        for index, output in zip(generation, outputs, strict=True):
            segments[index] = output
    return torch.cat(segments)
