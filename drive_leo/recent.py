"""A cache with a budget, which drops what was used longest ago."""

from collections import OrderedDict
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Key = TypeVar("Key")
Held = TypeVar("Held", bound=Sized)


class Recent(Generic[Key, Held]):
    """The newest stays whatever its size, as it is in memory anyway. For one thread at a time."""

    def __init__(self, max_bytes: float, max_count: int) -> None:
        self._max_bytes, self._max_count = max_bytes, max_count
        self._held: OrderedDict[Key, Held] = OrderedDict()
        self.nbytes = 0

    def get(self, key: Key) -> Held | None:
        if key in self._held:
            self._held.move_to_end(key)
        return self._held.get(key)

    def put(self, key: Key, value: Held) -> None:
        if key in self._held:
            self.nbytes -= self._held.pop(key).nbytes
        self._held[key] = value
        self.nbytes += value.nbytes
        while len(self._held) > 1 and (len(self._held) > self._max_count or self.nbytes > self._max_bytes):
            self.nbytes -= self._held.popitem(last=False)[1].nbytes

    def items(self) -> list[tuple[Key, Held]]:
        return list(self._held.items())
