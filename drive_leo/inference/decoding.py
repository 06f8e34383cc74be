"""Growing many continuations of scenes that are already prefilled, as one forest."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drive_leo.inference.kv_cache import (
    CacheAttention,
    KVCache,
    LoneAttention,
    Slots,
    Span,
    Spans,
    on_device,
    own_spans,
)
from drive_leo.model.attention import QUERY_BLOCK, Attention, KeysAndValues
from drive_leo.model.base import Conditioning, SceneModel
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.model.packing import is_packed
from drive_leo.model.recurrence import Rule, State, advance

States = Mapping[int, State]
LONE_TOKENS = 1024
"""A CPU copies a lone branch's keys to one place while they are so few that the copy soon pays."""
_LONE_ROOM = 128


def _state_bytes(states: States) -> int:
    return sum(part.nbytes for state in states.values() for part in state)


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(frozen=True, eq=False)
class Prefix:
    """A scene's root as the language model has read it. A layer is in either `layers` or `states`."""

    layers: KeysAndValues
    states: States
    conditioning: Conditioning
    tokens: int
    next_position: int
    digest: str

    @property
    def nbytes(self) -> int:
        tensors = [*(each for layer in self.layers.values() for each in layer), *self.conditioning.values()]
        return sum(tensor.nbytes for tensor in tensors) + _state_bytes(self.states)


@dataclass(frozen=True, eq=False)
class Past:
    """What a branch has read beyond its scene, kept for a follow-up."""

    ids: tuple[int, ...]
    layers: Tensor
    states: States

    @property
    def nbytes(self) -> int:
        return self.layers.nbytes + _state_bytes(self.states)

    def usable(self, ids: Sequence[int]) -> int:
        """How many of these it saves reading. State cannot be wound back, so then it is all or nothing."""
        shared = shared_start(self.ids, ids)
        return 0 if self.states and shared < len(self.ids) else shared


@dataclass(eq=False)
class Branch:
    prefix: Prefix
    states: dict[int, State]
    ids: list[int] = field(default_factory=list)
    slots: Slots = field(default_factory=lambda: np.zeros(0, np.int64))


Run = tuple[Branch, int, int]
"""A branch's tokens from one place up to another."""


@dataclass
class Pass:
    """One forward pass over runs of tokens, for layers that attend and for those that carry state."""

    attention: Attention
    runs: Sequence[Run]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self.attention.attend(layer, query, key, value, scale)

    def carry(self, layer: int, rule: Rule, inputs: Tensor) -> Tensor:
        starts = [branch.states[layer] for branch, _, _ in self.runs]
        outputs, ends = advance(rule, inputs.split([end - start for _, start, end in self.runs]), starts)
        for (branch, _, _), state in zip(self.runs, ends, strict=True):
            branch.states[layer] = state
        return torch.cat(outputs)


def _blocks(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs in order, cut so that no pass reads more than QUERY_BLOCK tokens."""
    blocks: list[list[Run]] = [[]]
    room = QUERY_BLOCK
    for branch, start, end in runs:
        while start < end:
            if not room:
                blocks, room = [*blocks, []], QUERY_BLOCK
            taken = min(room, end - start)
            blocks[-1].append((branch, start, start + taken))
            start, room = start + taken, room - taken
    return blocks


class Batch:
    """Branches of any number of scenes, which cannot see each other. Each may come and go at any token.

    Give a scene's branches next to each other, and its keys are read once for all of them.
    """

    def __init__(self, model: SceneModel) -> None:
        self.model, self.device = model, model.device
        self.packed = is_packed(model.language_model)
        self._cache: KVCache | None = None
        self._lone: dict[Branch, LoneAttention] = {}

    @property
    def cache(self) -> KVCache:
        assert self._cache
        return self._cache

    def quickly(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.packed else quick_linears(self.device)

    def open(self, prefix: Prefix, source: Past | Branch | None = None, known: int = 0) -> Branch:
        """A new branch, which starts with `known` tokens of an earlier turn or of another branch."""
        self._cache = self._cache or KVCache(next(iter(prefix.layers.values()))[0], list(prefix.layers))
        if source is None or not known:
            return Branch(prefix, dict(prefix.states))
        branch = Branch(prefix, dict(source.states), list(source.ids[:known]))
        if isinstance(source, Past):
            branch.slots = self.cache.fill(source.layers[:, :known])
        else:
            branch.slots = self.cache.share(source.slots[:known])
            if source in self._lone:
                self._lone = {branch: self._lone[source]}
        return branch

    def past(self, branch: Branch) -> Past:
        states = {layer: tuple(part.clone() for part in state) for layer, state in branch.states.items()}
        return Past(tuple(branch.ids), self.cache.read(branch.slots), states)

    def rewind(self, branch: Branch, length: int) -> None:
        """Keep its first tokens alone. Its state, if it has any, is then of no use."""
        self.cache.release(branch.slots[length:])
        branch.ids, branch.slots = branch.ids[:length], branch.slots[:length]

    def rest(self) -> None:
        """With no branch left, give the memory back."""
        self._cache, self._lone = None, {}

    def extend(self, branch: Branch, ids: Sequence[int]) -> Run:
        """Make room for tokens, which `read` then takes."""
        branch.ids += ids
        branch.slots = np.concatenate([branch.slots, self.cache.take(len(ids))])
        return branch, len(branch.ids) - len(ids), len(branch.ids)

    def read(self, runs: Sequence[Run]) -> tuple[Tensor, ...]:
        """Each run's hidden states, [tokens, width]."""
        hidden = torch.cat([self._read(block) for block in _blocks(runs)])
        return hidden.split([end - start for _, start, end in runs])

    def step(self, branches: Sequence[Branch], tokens: Tensor) -> Tensor:
        """Read a token for each branch, which only the device need know. Their `ids` get a 0 for it."""
        return self._read([self.extend(branch, [0]) for branch in branches], tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        with self.quickly():
            return self.model.logits(hidden)

    def _places(self, runs: Sequence[Run]) -> Tensor:
        """[3, tokens]: ids, positions and slots."""
        columns: list[Any] = [
            [
                branch.ids[start:end],
                np.arange(start, end) + branch.prefix.next_position,
                branch.slots[start:end],
            ]
            for branch, start, end in runs
        ]
        return on_device(np.concatenate(columns, axis=1), self.device)

    def _own(self, runs: Sequence[Run], reach: int = 0) -> Spans:
        return own_spans(
            self.cache, [(branch.slots[:end], end - start) for branch, start, end in runs], reach
        )

    def _alone(self, runs: Sequence[Run]) -> LoneAttention | None:
        """Any other pass ends the copy, so that it is never behind its branch."""
        (branch, start, end), *others = runs
        lone, self._lone = self._lone.get(branch), {}
        if others or self.device.type != "cpu" or branch.prefix.tokens + end > LONE_TOKENS:
            return None
        if lone is None or end > lone.room:
            lone = LoneAttention(
                branch.prefix.layers, self.cache.read(branch.slots[:start]), end + _LONE_ROOM
            )
        lone.begin(start, end)
        self._lone = {branch: lone}
        return lone

    def _read(self, runs: Sequence[Run], tokens: Tensor | None = None) -> Tensor:
        prefixes, lengths, spans = [], list[int](), []
        for prefix, some in groupby(runs, lambda run: run[0].prefix):
            first, length = sum(lengths), sum(end - start for _, start, end in some)
            prefixes.append(prefix)
            lengths.append(length)
            spans.append(Span(slice(first, first + length), 1, prefix.layers.__getitem__))
        conditioning = {
            name: [prefix.conditioning[name][0] for prefix in prefixes] for name in prefixes[0].conditioning
        }
        ids, positions, slots = self._places(runs)
        lone = self._alone(runs)
        attention = Pass(lone or CacheAttention(self.cache, slots, Spans(spans), self._own(runs)), runs)
        embeddings = self.model.get_input_embeddings()(ids if tokens is None else tokens)
        with self.quickly():
            hidden = self.model.read(embeddings, positions, attention, conditioning, lengths)
        if lone:
            self.cache.store.index_copy_(1, slots, lone.tokens(*runs[0][1:]))
        return hidden
