"""Keys and values for decoding, in slots that branches take as they grow and give back as they end."""

import heapq
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from drive_leo.inputs import moved
from drive_leo.model.attention import additive

FREE = -2
"""The owner of a slot that nothing may see."""


class KVCache:
    """Each slot has an owner, a root or a branch, and an order within it. The masks follow from those.

    `store` is [layers, 2, key heads, slots, width]; `layer_numbers` are the layers that have attention.
    """

    def __init__(self, like: Tensor, layer_numbers: Sequence[int], capacity: int) -> None:
        self._layer_index = {number: index for index, number in enumerate(layer_numbers)}
        self.store = like.new_zeros(len(layer_numbers), 2, like.shape[1], 0, like.shape[3])
        self.owners = self.orders = torch.zeros(0, dtype=torch.long, device=like.device)
        self.used = 0
        self._free: list[int] = []
        self._resize(capacity)

    @property
    def capacity(self) -> int:
        return len(self.owners)

    def _resize(self, capacity: int) -> None:
        more = capacity - self.capacity
        self._free += range(self.capacity, capacity)
        self.store = F.pad(self.store, (0, 0, 0, more))
        self.layers = [(layer[:1], layer[1:]) for layer in self.store]
        self.owners, self.orders = F.pad(self.owners, (0, more), value=FREE), F.pad(self.orders, (0, more))

    def take(self, count: int) -> list[int]:
        """The lowest free slots, which keeps the stretch that attention reads short."""
        if (lacking := count - len(self._free)) > 0:
            self._resize(self.capacity + lacking + max(256, self.capacity // 4))
        slots = [heapq.heappop(self._free) for _ in range(count)]
        self.used = max([self.used, *(slot + 1 for slot in slots[-1:])])
        return slots

    def _index(self, slots: Sequence[int]) -> Tensor:
        index: Tensor = moved(torch.tensor(slots, dtype=torch.long), self.store.device)
        return index

    def fill(self, owner: int, layers: Iterable[Sequence[Tensor] | Tensor], count: int) -> list[int]:
        """Copy in each layer's keys and values for `count` tokens that are known already."""
        slots = self.take(count)
        index = self._index(slots)
        for (keys, values), (key, value) in zip(self.layers, layers, strict=True):
            keys.index_copy_(2, index, key)
            values.index_copy_(2, index, value)
        self.owners.index_fill_(0, index, owner)
        self.orders.index_copy_(0, index, torch.arange(count, device=index.device))
        return slots

    def read(self, slots: Sequence[int]) -> Tensor:
        """A copy, as `fill` takes it: [layers, 2, 1, key heads, tokens, width]."""
        return self.store.index_select(3, self._index(slots))[:, :, None]

    def release(self, slots: Sequence[int]) -> None:
        self.owners.index_fill_(0, self._index(slots), FREE)
        for slot in slots:
            heapq.heappush(self._free, slot)

    def aim(self, slots: Tensor, owners: Tensor, orders: Tensor, roots: Tensor, reach: int) -> Tensor:
        """Claim a slot for each token of the next pass. Gives which of the first `reach` slots each sees."""
        self.owners.index_copy_(0, slots, owners)
        self.orders.index_copy_(0, slots, orders)
        self._slots = slots
        own = (self.owners[:reach] == owners[:, None]) & (self.orders[:reach] <= orders[:, None])
        return own | (self.owners[:reach] == roots[:, None])

    def write(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Put a layer's new keys and values in the claimed slots, and give all of that layer's."""
        keys, values = self.layers[self._layer_index[layer]]
        return keys.index_copy_(2, self._slots, key), values.index_copy_(2, self._slots, value)


class CacheAttention:
    """One pass of tokens that continue branches in a cache, which holds one copy of each root.

    `places` is [4, tokens]: each token's slot, its branch, its order within that, and its root.
    """

    def __init__(self, cache: KVCache, places: Tensor, reach: int) -> None:
        self.cache, self.reach = cache, reach
        slots, owners, orders, roots = places
        self.mask = additive(cache.aim(slots, owners, orders, roots, reach), cache.store.dtype)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self.cache.write(layer, key, value)
        # Heads that share a key head become further queries of it, so no key is copied.
        folded = query.reshape(1, key.shape[1], -1, query.shape[-1])
        if len(self.mask) != folded.shape[2]:
            self.mask = self.mask.repeat(query.shape[1] // key.shape[1], 1)
        output = F.scaled_dot_product_attention(
            folded, keys[:, :, : self.reach], values[:, :, : self.reach], self.mask, scale=scale
        )
        return output.reshape(query.shape)
