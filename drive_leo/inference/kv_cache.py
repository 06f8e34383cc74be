"""The KV cache of questions and answers, and attention over it and over their scenes.

A token attends in two parts, which are then merged: to its scene, whose keys are read once for all of its
questions, and to its own branch. So a pass never touches a key that none of its tokens may see.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drive_leo.inputs import moved
from drive_leo.model.attention import KeysAndValues, additive

Slots = NDArray[np.int64]


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor: Tensor = moved(torch.from_numpy(array), device)
    return tensor


class KVCache:
    """Slots that branches take as they grow, share where they start alike, and give back as they end.

    `store` is [layers, slots, 2, key heads, width]; `layer_numbers` are the layers that have attention.
    """

    def __init__(self, like: Tensor, layer_numbers: Sequence[int]) -> None:
        self._layer_numbers = layer_numbers
        self.store = like.new_zeros(len(layer_numbers), 0, 2, like.shape[1], like.shape[3])
        self._users = np.zeros(0, np.int64)

    def take(self, count: int) -> Slots:
        if (lacking := count - int((self._users == 0).sum())) > 0:
            held, more = self.store, lacking + max(1024, len(self._users) // 2)
            self._users = np.pad(self._users, (0, more))
            self.store = held.new_empty(len(held), len(self._users), *held.shape[2:])
            self.store[:, : held.shape[1]] = held
            self.layers = dict(zip(self._layer_numbers, self.store, strict=True))
        return self.share(np.flatnonzero(self._users == 0)[:count])

    def share(self, slots: Slots) -> Slots:
        self._users[slots] += 1
        return slots

    def release(self, slots: Slots) -> None:
        self._users[slots] -= 1

    def read(self, slots: Slots) -> Tensor:
        """A copy, as `fill` takes it."""
        return self.store.index_select(1, on_device(slots, self.store.device))

    def fill(self, known: Tensor) -> Slots:
        slots = self.take(known.shape[1])
        self.store.index_copy_(1, on_device(slots, known.device), known)
        return slots

    def gather(self, table: Tensor, layer: int) -> Sequence[Tensor]:
        """Keys and values, [branches, key heads, tokens, width], of the slots [branches, tokens]."""
        found = self.layers[layer].index_select(0, table.view(-1))
        return found.view(*table.shape, *found.shape[1:]).permute(2, 0, 3, 1, 4).unbind()


def by_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Sequence[Tensor]:
    """Attention and its log-sum-exp. Fused kernels divide work by query, which idles a GPU on so few."""
    queries, keys = query.flatten(0, 1), key.flatten(0, 1).mT
    with torch.autocast(query.device.type, enabled=False):
        if query.is_cuda and query.dtype != torch.float32:
            scores = torch.bmm(queries, keys, out_dtype=torch.float32)
        else:
            scores = torch.bmm(queries.float(), keys.float())
        scores = scores.view(*query.shape[:3], -1)
        scores = scores * scale if mask is None else torch.add(mask, scores, alpha=scale)
        weights = scores.softmax(-1)
        return weights.to(value.dtype) @ value, scores.amax(-1) - weights.amax(-1).log()


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Sequence[Tensor]:
    if query.is_cpu:
        return torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=mask, scale=scale
        )
    return by_products(query, key, value, mask, scale)


@dataclass
class Span:
    """`count` equal runs of a pass's tokens, each with keys of its own.

    `mask` is [count, 1, a run's tokens or 1, keys], and `slots` is where in the cache the keys lie.
    """

    tokens: Tensor | slice
    count: int
    keys: Callable[[int], Sequence[Tensor]]
    mask: Tensor | None = None
    slots: Tensor | None = None

    def attend(self, layer: int, queries: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """[tokens, key heads, heads that share one, width] in and out, with the log-sum-exp."""
        _, heads, sharing, width = queries.shape
        # Heads that share a key head become further queries of it, so no key is copied.
        runs = queries[self.tokens].view(self.count, -1, heads, sharing, width)
        folded = runs.transpose(1, 2).reshape(self.count, heads, -1, width)
        if self.mask is not None and self.mask.shape[2] not in (1, folded.shape[2]):
            self.mask = self.mask.repeat_interleave(sharing, 2)
        keys, values = self.keys(layer)
        output, total = _attend(folded, keys, values, self.mask, scale)
        return (
            output.unflatten(2, (-1, sharing)).transpose(1, 2).flatten(0, 1),
            total.unflatten(2, (-1, sharing)).transpose(1, 2).flatten(0, 1),
        )


@dataclass
class Spans:
    """Spans that hold each token of a pass. `back` finds those among their outputs, if they are reordered."""

    each: Sequence[Span]
    back: Tensor | None = None

    def attend(self, layer: int, queries: Tensor, scale: float) -> Sequence[Tensor]:
        found = [span.attend(layer, queries, scale) for span in self.each]
        joined = found[0] if len(found) == 1 else [torch.cat(parts) for parts in zip(*found, strict=True)]
        return joined if self.back is None else [part[self.back] for part in joined]


def _padded(rows: Sequence[Slots], length: int) -> Slots:
    """Each row's last value is repeated, so that padding reads nothing of another's."""
    table = np.empty((len(rows), length), np.int64)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)], place[len(row) :] = row, row[-1]
    return table


def own_spans(cache: KVCache, runs: Sequence[tuple[Slots, int]], reach: int = 0) -> Spans:
    """Each run is its branch's slots, of which the last so many are new.

    Runs of like size go together, so padding is small. With `reach`, all are padded to that many slots.
    """
    device, ends = cache.store.device, np.cumsum([length for _, length in runs])
    classes: dict[tuple[int, int], list[int]] = {}
    for index, (slots, length) in enumerate(runs):
        size = 0 if length == 1 else max(5, length.bit_length()), reach or max(6, len(slots).bit_length())
        classes.setdefault(size, []).append(index)
    in_order = len(classes) == 1 and len({length for _, length in runs}) == 1
    spans, order = [], []
    for members in classes.values():
        sizes, lengths = np.array([(len(runs[n][0]), runs[n][1]) for n in members]).T
        within = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
        order.append(((ends[members] - lengths)[:, None] + within).ravel())
        table = _padded([runs[n][0] for n in members], reach or sizes.max())
        visible = np.arange(table.shape[1]) <= ((sizes - lengths)[:, None] + within)[:, None, :, None]
        mask = additive(on_device(visible, device), cache.store.dtype) if reach or not visible.all() else None
        tokens = slice(None) if in_order else on_device(order[-1], device)
        held = on_device(table, device)
        spans.append(Span(tokens, len(members), partial(cache.gather, held), mask, held))
    if in_order:
        return Spans(spans)
    return Spans(spans, on_device(np.unique(np.concatenate(order), return_index=True)[1], device))


@dataclass
class CacheAttention:
    """One pass of tokens that continue branches. Their keys and values go into `slots`."""

    cache: KVCache
    slots: Tensor
    scenes: Spans
    own: Spans

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.cache.layers[layer].index_copy_(0, self.slots, torch.cat([key, value]).permute(2, 0, 1, 3))
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        scene, scene_total = self.scenes.attend(layer, queries, scale)
        own, own_total = self.own.attend(layer, queries, scale)
        share = (own_total - scene_total).sigmoid_().to(own.dtype)
        return scene.lerp(own, share[..., None]).flatten(1, 2).transpose(0, 1)[None]


class LoneAttention:
    """One branch's keys and values behind a copy of its scene's, so that a layer attends in one call.

    On a CPU, the many small calls of attending in two parts take a sixth of a lone answer's step.
    """

    def __init__(self, scene: KeysAndValues, known: Tensor, room: int) -> None:
        """`known` is from `KVCache.read`, and `room` is for the branch's tokens, those among them."""
        self._numbers, self._first = list(scene), next(iter(scene.values()))[0].shape[2]
        self.room, (layers, count, _, heads, width) = room, known.shape
        self._store = known.new_empty(2, layers, 1, heads, self._first + room, width)
        for part, kept in enumerate(self._store[..., : self._first, :]):
            for layer, place in zip(scene.values(), kept, strict=True):
                place.copy_(layer[part])
        self.tokens(0, count).copy_(known)

    def tokens(self, start: int, end: int) -> Tensor:
        """The branch's, in the KV cache's layout."""
        return self._store[:, :, 0, :, self._first + start : self._first + end].permute(1, 3, 0, 2, 4)

    def begin(self, start: int, end: int) -> None:
        """The next pass reads these tokens of the branch."""
        seen = self._store[..., : self._first + end, :]
        layers = zip(*seen, *seen[..., self._first + start :, :], strict=True)
        self._layers = dict(zip(self._numbers, layers, strict=True))
        visible = torch.ones(end - start, seen.shape[-2], dtype=torch.bool).tril_(self._first + start)
        self._mask = additive(visible, seen.dtype) if end - start > 1 else None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values, new_keys, new_values = self._layers[layer]
        new_keys.copy_(key)
        new_values.copy_(value)
        folded = query.reshape(1, key.shape[1], -1, key.shape[3])
        if self._mask is not None and len(self._mask) != folded.shape[2]:
            self._mask = self._mask.repeat(query.shape[1] // key.shape[1], 1)
        return _attend(folded, keys, values, self._mask, scale)[0].reshape(query.shape)
