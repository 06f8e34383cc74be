"""Decoding steps for a GPU: all scenes in one product, and few enough shapes to replay as CUDA graphs."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from drive_leo.inference.decoding import Batch, Branch, Pass, Prefix, States
from drive_leo.inference.kv_cache import CacheAttention, Span, Spans, on_device
from drive_leo.model.base import SceneModel
from drive_leo.model.recurrence import Rule

Capture = Callable[[Callable[[], None]], Callable[[], None]]
"""Records a step and gives what replays it. It may run the step."""


def _rounded(number: int, least: int) -> int:
    return max(least, 1 << (number - 1).bit_length())


def cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # Libraries set their workspaces up on a first call, which cannot be recorded.
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


class _Stack:
    """A copy of the live scenes' keys and values, side by side. A scene keeps its place while it lives."""

    def __init__(self, like: Prefix, count: int, length: int) -> None:
        self.shape = count, length
        key = next(iter(like.layers.values()))[0]
        shape = 2, count, key.shape[1], length, key.shape[3]
        self._layers = {number: key.new_zeros(shape).unbind() for number in like.layers}
        self._mask = key.new_zeros(count, 1, 1, length)
        self._digests = [""] * count

    def _place(self, prefix: Prefix, live: set[str]) -> int:
        if prefix.digest not in self._digests:
            place = next(n for n, digest in enumerate(self._digests) if digest not in live)
            self._digests[place] = prefix.digest
            for number, layer in prefix.layers.items():
                for kept, new in zip(self._layers[number], layer, strict=True):
                    kept[place, :, : prefix.tokens] = new[0]
            self._mask[place, ..., : prefix.tokens].zero_()
            self._mask[place, ..., prefix.tokens :].fill_(-torch.inf)
        return self._digests.index(prefix.digest)

    def spans(self, prefixes: Sequence[Prefix], rows: int) -> Spans:
        """For a token of each prefix. Rows beyond those repeat the last."""
        live = {prefix.digest for prefix in prefixes}
        places = [self._place(prefix, live) for prefix in prefixes]
        width = _rounded(max(map(places.count, places)), 4)
        back = [place * width + places[:row].count(place) for row, place in enumerate(places)]
        tokens = np.zeros(self.shape[0] * width, np.int64)
        tokens[back] = range(len(back))
        span = Span(on_device(tokens, self._mask.device), self.shape[0], self._layers.__getitem__, self._mask)
        return Spans([span], on_device(np.array(back + back[-1:] * (rows - len(back))), self._mask.device))


def _inputs(tokens: Tensor, positions: Tensor, attention: CacheAttention) -> list[Tensor]:
    (scenes,), (own,) = attention.scenes.each, attention.own.each
    parts = tokens, positions, attention.slots, scenes.tokens, attention.scenes.back, own.slots, own.mask
    return [part for part in parts if isinstance(part, Tensor)]


class _Step:
    """All that it reads and writes stays at one address."""

    def __init__(
        self, model: SceneModel, tokens: Tensor, positions: Tensor, attention: CacheAttention, like: States
    ) -> None:
        self.model, self.attend, self.inputs = model, attention.attend, _inputs(tokens, positions, attention)
        self.hidden = torch.empty_like(model.get_input_embeddings()(tokens))
        self.states = {
            layer: tuple(part.new_zeros(len(tokens), *part.shape[1:]) for part in state)
            for layer, state in like.items()
        }

    def hold(self, rows: Sequence[Branch]) -> None:
        """Move the branches' states here, where each step then changes them in place."""
        for layer, state in self.states.items():
            for index, part in enumerate(state):
                part.copy_(torch.cat([branch.states[layer][index] for branch in rows]))
            for row, branch in enumerate(dict.fromkeys(rows)):
                branch.states[layer] = tuple(part[row : row + 1] for part in state)

    def carry(self, layer: int, rule: Rule, inputs: Tensor) -> Tensor:
        outputs, state = rule(inputs[:, None], None, self.states[layer])
        for kept, new in zip(self.states[layer], state, strict=True):
            kept.copy_(new)
        return outputs[:, 0]

    def run(self) -> None:
        tokens, positions = self.inputs[:2]
        self.hidden.copy_(self.model.read(self.model.get_input_embeddings()(tokens), positions, self))


class FixedBatch(Batch):
    """With `capture`, rows and lengths are rounded up, and each shape's step is recorded once."""

    def __init__(self, model: SceneModel, capture: Capture | None = None) -> None:
        super().__init__(model)
        self._capture = capture
        self._stack: _Stack | None = None
        self._steps: dict[tuple[torch.Size, ...], tuple[_Step, Callable[[], None]]] = {}
        self._recorded_on: tuple[object, object] = (None, None)
        self._last: tuple[_Step | None, list[Branch]] = (None, [])

    def rest(self) -> None:
        if not self._capture:
            super().rest()
            self._stack = None

    def _scenes(self, branches: Sequence[Branch], rows: int) -> Spans:
        prefixes = [branch.prefix for branch in branches]
        longest = max(prefix.tokens for prefix in prefixes)
        shape = _rounded(len({prefix.digest for prefix in prefixes}), 1), longest + -longest % 128
        if self._stack is None or self._stack.shape != shape:
            self._stack = _Stack(prefixes[0], *shape)
        return self._stack.spans(prefixes, rows)

    def step(self, branches: Sequence[Branch], tokens: Tensor) -> Tensor:
        runs, self._lone = [self.extend(branch, [0]) for branch in branches], {}
        if not self._capture:
            _, positions, slots = self._places(runs)
            attention = CacheAttention(self.cache, slots, self._scenes(branches, len(runs)), self._own(runs))
            return self.model.read(
                self.model.get_input_embeddings()(tokens), positions, Pass(attention, runs)
            )

        # A spare row does what the last one does.
        spare = _rounded(len(runs), 8) - len(runs)
        runs, tokens = runs + runs[-1:] * spare, torch.cat([tokens, tokens[-1:].expand(spare)])
        _, positions, slots = self._places(runs)
        own = self._own(runs, _rounded(max(end for _, _, end in runs), 128))
        fixed = CacheAttention(self.cache, slots, self._scenes(branches, len(runs)), own)
        if self._recorded_on[0] is not self.cache.store or self._recorded_on[1] is not self._stack:
            self._steps, self._recorded_on = {}, (self.cache.store, self._stack)
        inputs = _inputs(tokens, positions, fixed)
        if (shapes := tuple(each.shape for each in inputs)) not in self._steps:
            step = _Step(self.model, tokens, positions, fixed, branches[0].states)
            self._steps[shapes] = step, self._capture(step.run)
        step, replay = self._steps[shapes]
        if self._last != (step, list(branches)):
            self._last = step, list(branches)
            step.hold([branch for branch, _, _ in runs])
        for kept, new in zip(step.inputs, inputs, strict=True):
            kept.copy_(new)
        replay()
        return step.hidden[: len(branches)]
