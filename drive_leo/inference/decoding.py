"""Growing many continuations of scenes that are already encoded, as one forest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby

import torch
from torch import Tensor

from drive_leo.inference.kv_cache import CacheAttention, KVCache
from drive_leo.inputs import moved
from drive_leo.model.attention import QUERY_BLOCK, KeysAndValues
from drive_leo.model.base import Conditioning, SceneModel
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.model.recurrence import Rule, State, advance
from drive_leo.spec import Settings

States = Mapping[int, State]


def _state_bytes(states: States) -> int:
    return sum(part.nbytes for state in states.values() for part in state)


@dataclass(frozen=True, eq=False)
class EncodedScene:
    """A root as the language model has read it. `key` seeds sampling, and `digest` names its content.

    `layers` leaves out those that are in `states`. Text goes on at `next_position`.
    """

    layers: KeysAndValues
    conditioning: Conditioning
    tokens: int
    lead: str
    key: int
    states: States
    next_position: int
    digest: str

    @property
    def nbytes(self) -> int:
        tensors = [tensor for layer in self.layers for tensor in layer] + list(self.conditioning.values())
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

    def usable(self, prompt: Sequence[int]) -> int:
        """How much of a prompt it saves reading. State cannot be wound back, so then it is all or nothing."""
        same = next(
            (n for n, (a, b) in enumerate(zip(self.ids, prompt, strict=False)) if a != b), len(self.ids)
        )
        shared = min(same, len(prompt) - 1)
        return 0 if self.states and shared < len(self.ids) else shared


@dataclass(eq=False)
class _Root:
    scene: EncodedScene
    cache: KVCache
    owner: int
    slots: list[int]
    branches: int = 0


@dataclass(eq=False)
class Branch:
    root: _Root
    owner: int
    states: dict[int, State]
    ids: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)

    def extend(self, ids: Sequence[int]) -> list[tuple[int, ...]]:
        """Each new token's id and position, and then its place as CacheAttention takes it."""
        start, first = len(self.ids), self.root.scene.next_position
        self.ids += ids
        self.slots += self.root.cache.take(len(ids))
        return [
            (self.ids[order], first + order, self.slots[order], self.owner, order, self.root.owner)
            for order in range(start, len(self.ids))
        ]


class _Pass:
    """One forward pass over runs of tokens, each of which continues a branch."""

    def __init__(self, runs: Sequence[tuple[Branch, int]], places: Tensor) -> None:
        self.branches, self.lengths = [branch for branch, _ in runs], [length for _, length in runs]
        caches = [
            (cache, sum(n for _, n in some)) for cache, some in groupby(runs, lambda run: run[0].root.cache)
        ]
        self.sizes = [size for _, size in caches]
        parts = zip(caches, places.split(self.sizes, 1), strict=True)
        self.parts = [CacheAttention(cache, part, cache.used) for (cache, _), part in parts]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if len(self.parts) == 1:
            return self.parts[0].attend(layer, query, key, value, scale)
        pieces = zip(self.parts, *(each.split(self.sizes, 2) for each in (query, key, value)), strict=True)
        return torch.cat([part.attend(layer, q, k, v, scale) for part, q, k, v in pieces], 2)

    def carry(self, layer: int, rule: Rule, inputs: Tensor) -> Tensor:
        starts = [branch.states[layer] for branch in self.branches]
        outputs, ends = advance(rule, inputs.split(self.lengths), starts)
        for branch, end in zip(self.branches, ends, strict=True):
            branch.states[layer] = end
        return torch.cat(outputs)


class Batch:
    """Branches of any number of scenes, which cannot see each other. Each may come and go at any token.

    A scene has a cache to itself, so that no query is multiplied with another scene's keys.
    """

    def __init__(self, model: SceneModel) -> None:
        self.model = model
        self._roots: dict[EncodedScene, _Root] = {}
        self._owners = count()

    def _cache_for(self, scene: EncodedScene, room: int) -> KVCache:
        numbers = [n for n in range(len(scene.layers) + len(scene.states)) if n not in scene.states]
        return KVCache(scene.layers[0][0], numbers, scene.tokens + room)

    def open(self, scene: EncodedScene, room: int, past: Past | None, known: int) -> Branch:
        """A new branch, with `known` tokens of `past`. `room` is how far its scene's branches may grow."""
        if scene not in self._roots:
            cache, owner = self._cache_for(scene, room), next(self._owners)
            self._roots[scene] = _Root(scene, cache, owner, cache.fill(owner, scene.layers, scene.tokens))
        branch = Branch(self._roots[scene], next(self._owners), dict(scene.states))
        branch.root.branches += 1
        if past and known:
            branch.ids, branch.states = list(past.ids[:known]), dict(past.states)
            branch.slots = branch.root.cache.fill(branch.owner, past.layers[..., :known, :], known)
        return branch

    def past(self, branch: Branch) -> Past:
        states = {layer: tuple(part.clone() for part in state) for layer, state in branch.states.items()}
        return Past(tuple(branch.ids), branch.root.cache.read(branch.slots), states)

    def close(self, branch: Branch) -> None:
        root = branch.root
        root.cache.release(branch.slots)
        root.branches -= 1
        if not root.branches:
            root.cache.release(self._roots.pop(root.scene).slots)

    def grow(self, tokens: Mapping[Branch, Sequence[int]]) -> list[Tensor]:
        """Append tokens to branches. Gives each one's new hidden states, [tokens, width]."""
        branches = sorted(tokens, key=lambda branch: branch.root.owner)
        rows = [(branch, row) for branch in branches for row in branch.extend(tokens[branch])]
        hidden = torch.cat(
            [self._read(rows[at : at + QUERY_BLOCK]) for at in range(0, len(rows), QUERY_BLOCK)]
        )
        found = dict(zip(branches, hidden.split([len(tokens[branch]) for branch in branches]), strict=True))
        return [found[branch] for branch in tokens]

    def _read(self, rows: Sequence[tuple[Branch, tuple[int, ...]]]) -> Tensor:
        table = moved(torch.tensor([row for _, row in rows]).T.contiguous(), self.model.device)
        runs = [(branch, len(list(run))) for branch, run in groupby(branch for branch, _ in rows)]
        trees = [(root.scene, len(list(run))) for root, run in groupby(branch.root for branch, _ in rows)]
        conditioning = {
            name: [scene.conditioning[name][0] for scene, _ in trees] for name in trees[0][0].conditioning
        }
        embeddings = self.model.get_input_embeddings()(table[0])
        with quick_linears(embeddings.device, embeddings.dtype):
            return self.model.read(
                embeddings, table[1], _Pass(runs, table[2:]), conditioning, [length for _, length in trees]
            )


class Sampler:
    """Chooses one answer's tokens. It draws from a stream of its own, whatever else is being asked."""

    def __init__(self, scene: EncodedScene, prompt: Sequence[int], settings: Settings) -> None:
        self._settings = settings
        self._generator = torch.Generator().manual_seed(hash((settings.seed, scene.key, *prompt)) % 2**63)

    def choose(self, logits: Tensor, likeliest: int) -> int:
        if not self._settings.temperature:
            return likeliest
        scaled = (logits - logits[likeliest]).cpu().double() / self._settings.temperature
        probabilities, tokens = scaled.float().softmax(-1).sort(descending=True)
        probabilities[probabilities.cumsum(0) - probabilities >= self._settings.top_p] = 0
        return int(tokens[torch.multinomial(probabilities, 1, generator=self._generator)])


def next_logits(model: SceneModel, hidden: Sequence[Tensor]) -> Tensor:
    last = torch.stack([each[-1] for each in hidden])
    with quick_linears(last.device, last.dtype):
        return model.logits(last)
