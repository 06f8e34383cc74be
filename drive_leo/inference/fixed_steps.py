"""Greedy decoding steps of fixed shapes that never wait for the host, which a CUDA graph can replay."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from drive_leo.inference.decoding import Batch, Branch, EncodedScene, States
from drive_leo.inference.kv_cache import CacheAttention, KVCache
from drive_leo.inputs import moved
from drive_leo.model.base import SceneModel
from drive_leo.model.recurrence import Rule

_IDLE = -3
"""The owner of the one slot that rows with no branch write to and read."""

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


class _Step:
    """All that it reads and writes stays at one address. It feeds each row the token that it chose."""

    def __init__(
        self, model: SceneModel, cache: KVCache, rows: int, reach: int, like: States, idle: int
    ) -> None:
        self.model, self.cache, self.reach = model, cache, reach
        self.tokens = torch.zeros(rows, dtype=torch.long, device=model.device)
        self.log_probs = torch.zeros(rows, device=model.device)
        self.idle = torch.tensor([0, idle, _IDLE, 0, _IDLE])[:, None].repeat(1, rows)
        self.table = self.idle.to(model.device, copy=True)
        self.states = {
            layer: tuple(part.new_zeros(rows, *part.shape[1:]) for part in state)
            for layer, state in like.items()
        }

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self._attention.attend(layer, query, key, value, scale)

    def carry(self, layer: int, rule: Rule, inputs: Tensor) -> Tensor:
        outputs, state = rule(inputs[:, None], None, self.states[layer])
        for kept, new in zip(self.states[layer], state, strict=True):
            kept.copy_(new)
        return outputs[:, 0]

    def run(self) -> None:
        self._attention = CacheAttention(self.cache, self.table[1:], self.reach)
        hidden = self.model.read(self.model.get_input_embeddings()(self.tokens), self.table[0], self)
        logits = self.model.logits(hidden)
        best, tokens = logits.max(-1)
        self.log_probs.copy_(best - logits.logsumexp(-1))
        self.tokens.copy_(tokens)


class FixedBatch(Batch):
    """All scenes share one cache, and rows and slots are rounded up, so that few shapes ever occur."""

    def __init__(self, model: SceneModel, capture: Capture | None = None) -> None:
        super().__init__(model)
        self._capture = capture
        self._cache: KVCache | None = None
        self._steps: dict[tuple[int, int], tuple[_Step, Callable[[], None]]] = {}

    def _cache_for(self, scene: EncodedScene, room: int) -> KVCache:
        if self._cache is None:
            self._cache = super()._cache_for(scene, room + 1)
            (self._idle_slot,) = self._cache.take(1)
        return self._cache

    def _step(self, cache: KVCache, branches: list[Branch]) -> tuple[_Step, Callable[[], None]]:
        rows, reach = _rounded(len(branches), 8), min(_rounded(cache.used, 1024), cache.capacity)
        # A cache that has grown lies elsewhere.
        if self._steps and self._capacity != cache.capacity:
            self._steps.clear()
        self._capacity: int = cache.capacity
        if (rows, reach) not in self._steps:
            step = _Step(self.model, cache, rows, reach, branches[0].states, self._idle_slot)
            self._steps[rows, reach] = step, self._capture(step.run) if self._capture else step.run
        return self._steps[rows, reach]

    def burst(self, last: Mapping[Branch, int], steps: int) -> list[list[tuple[int, float]]]:
        """Each branch's next greedy tokens and their log probabilities, whether or not it ends among them."""
        branches, count = list(last), len(last)
        plans = torch.tensor([branch.extend([token] * steps) for branch, token in last.items()])
        step, run = self._step(branches[0].root.cache, branches)
        tables = step.idle.repeat(steps, 1, 1)
        tables[:, :, :count] = plans.permute(1, 2, 0)[:, 1:]
        step.tokens[:count] = moved(plans[:, 0, 0], self.model.device)
        for layer, state in step.states.items():
            for index, part in enumerate(state):
                part[:count] = torch.cat([branch.states[layer][index] for branch in branches])

        found = []
        for table in moved(tables, self.model.device):
            step.table.copy_(table)
            run()
            found.append(torch.stack([step.tokens.float(), step.log_probs], 1))

        written = [[(int(token), p) for token, p in row] for row in torch.stack(found, 1)[:count].tolist()]
        for row, (branch, tokens) in enumerate(zip(branches, written, strict=True)):
            branch.ids[len(branch.ids) - steps + 1 :] = [token for token, _ in tokens[:-1]]
            for layer, state in step.states.items():
                branch.states[layer] = tuple(part[row : row + 1].clone() for part in state)
        return written
