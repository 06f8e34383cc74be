"""The index: each picture's vectors, in two files that only grow, and the work of adding to them."""

import math
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from drive_leo.errors import DriveLeoError
from drive_leo.storage.files import writing_to
from drive_leo.workflows.search.library import Part
from drive_leo.workflows.search.recordings import Keys

if TYPE_CHECKING:
    from drive_leo.workflows.search.embedder import Embedder

Vectors = NDArray[np.float32]
Item = TypeVar("Item")

DEFAULT_INDEX_MODEL = "google/siglip2-base-patch16-224"

_VECTORS_AT_ONCE = 1 << 16
_UNCHANGED_LEVELS = 6
"""Of 255: what any 2×2 block of a view may differ by: more than a camera's noise, and less than a lamp."""


class Stored(NamedTuple):
    """[pictures, regions, width] bytes, which `scales` of [pictures, regions] make unit vectors again."""

    codes: NDArray[np.int8]
    scales: NDArray[np.float32]

    def vectors(self, rows: NDArray[np.intp]) -> Vectors:
        return np.asarray(self.codes[rows] * self.scales[rows][..., None])

    def products(self, direction: Vectors) -> NDArray[np.float32]:
        """[pictures, regions]. This kernel reads the bytes as they are: twice as fast as converting them."""
        import torch

        codes, query = (
            torch.from_numpy(self.codes).flatten(0, 1),
            torch.from_numpy(direction).bfloat16()[None],
        )
        ones = torch.ones(_VECTORS_AT_ONCE, dtype=torch.bfloat16)
        parts = (torch._weight_int8pack_mm(query, c, ones[: len(c)]) for c in codes.split(_VECTORS_AT_ONCE))
        return np.asarray(torch.cat(list(parts), 1).float().numpy().reshape(self.scales.shape) * self.scales)


class Index:
    """`NAME.vectors` holds the codes of `Stored`, and `NAME.keys` which picture each is, with its scales."""

    def __init__(self, folder: Path, description: Mapping[str, Any]) -> None:
        stem, regions, width = folder / description["identity"], description["regions"], description["width"]
        self._vectors, self._keys = stem.with_suffix(".vectors"), stem.with_suffix(".keys")
        self._shape, self._entry = (regions, width), np.dtype([("key", "<i8"), ("scales", "<f4", (regions,))])

    def __len__(self) -> int:
        """What a kill left half written does not count."""
        if not (self._keys.is_file() and self._vectors.is_file()):
            return 0
        entries: int = self._keys.stat().st_size // self._entry.itemsize
        vectors: int = self._vectors.stat().st_size // math.prod(self._shape)
        return min(entries, vectors)

    def rows(self, keys: Keys) -> NDArray[np.intp]:
        """Where each key's vectors are, or -1."""
        if not len(self):
            return np.full(keys.shape, -1, np.intp)
        own = np.fromfile(self._keys, self._entry, len(self))["key"].copy()
        order = np.argsort(own, kind="stable")
        rows = order[np.searchsorted(own, keys, sorter=order).clip(max=len(own) - 1)]
        return np.where(own[rows] == keys, rows, -1)

    def stored(self) -> Stored:
        """Mapped, so that the system's cache holds them once for all processes."""
        scales = np.fromfile(self._keys, self._entry, len(self))["scales"].astype(np.float32)
        return Stored(np.memmap(self._vectors, np.int8, "c", shape=(len(scales), *self._shape)), scales)

    def add(self, keys: Keys, vectors: Vectors) -> None:
        """The vectors are on the disk before their keys vouch for them."""
        count, entries = len(self), np.zeros(len(keys), self._entry)
        scales = (np.abs(vectors).max(axis=-1) / 127).astype(np.float32)
        entries["key"], entries["scales"] = keys, scales
        codes = np.rint(vectors / scales[..., None]).astype(np.int8)
        self._keys.parent.mkdir(exist_ok=True)
        for path, values in ((self._vectors, codes), (self._keys, entries)):
            with writing_to(path), path.open("ab") as file:
                file.truncate(count * values[:1].nbytes)
                file.write(values.tobytes())
                file.flush()
                os.fsync(file.fileno())


class Embedded(NamedTuple):
    keys: Keys
    vectors: Vectors


class Fault(NamedTuple):
    """A moment that has no picture."""

    moment: int
    reason: str


@dataclass(eq=False)
class _View:
    """Pictures that look the same share it, and so its vectors."""

    pixels: NDArray[np.uint8]
    coarse: NDArray[np.int16]
    vectors: Vectors = field(default_factory=lambda: np.zeros(0, np.float32))


def _views(embedder: "Embedder", part: Part) -> Generator[tuple[int, list[_View]] | Fault, None, None]:
    recording = part.recording
    for camera in recording.cameras:
        last: list[_View] = []
        with closing(recording.pictures(camera, recording.times, embedder.picture_side)) as pictures:
            for moment, key, picture in zip(
                part.moments, recording.picture_keys(camera), pictures, strict=True
            ):
                if isinstance(picture, DriveLeoError):
                    yield Fault(moment, str(picture))
                    continue
                new = [
                    _View(np.asarray(v), np.asarray(v.reduce(2), np.int16)) for v in embedder.views(picture)
                ]
                # Against the view that was embedded, so that a slow change cannot creep past.
                last = [
                    old if np.abs(old.coarse - view.coarse).max() <= _UNCHANGED_LEVELS else view
                    for old, view in zip(last or new, new, strict=True)
                ]
                yield int(key), last


def embed(embedder: "Embedder", parts: Iterable[Part], readers: int) -> Iterator[Embedded | Fault]:
    """Decodes on other threads, and gives a batch at a time, which is all that a kill can lose."""

    def finished(batch: list[tuple[int, list[_View]]]) -> Embedded:
        fresh = list(dict.fromkeys(view for _, views in batch for view in views if not len(view.vectors)))
        for view, vectors in zip(
            fresh, embedder.embed_views([v.pixels for v in fresh]) if fresh else (), strict=True
        ):
            view.vectors = vectors
        joined = [embedder.joined([view.vectors for view in views]) for _, views in batch]
        return Embedded(np.array([key for key, _ in batch], np.int64), np.stack(joined))

    batch = []
    with closing(_read_ahead(partial(_views, embedder), parts, readers, 2 * embedder.batch)) as read:
        for item in read:
            if not isinstance(item, Fault):
                batch.append(item)
            if batch and (isinstance(item, Fault) or len(batch) == embedder.batch):
                yield finished(batch)
                batch = []
            if isinstance(item, Fault):
                yield item
    if batch:
        yield finished(batch)


def _read_ahead(
    read: Callable[[Part], Generator[Item, None, None]], parts: Iterable[Part], readers: int, most: int
) -> Generator[Item, None, None]:
    """Each part's items in their order, from several parts at once, at most `most` ahead of their taker."""
    waiting, left, lock, over = queue.Queue[Any](most), iter(parts), threading.Lock(), threading.Event()

    def taken() -> Part | None:
        with lock:
            return None if over.is_set() else next(left, None)

    def work() -> None:
        try:
            while part := taken():
                with closing(read(part)) as items:
                    for item in items:
                        if over.is_set():
                            break
                        waiting.put(item)
        except BaseException as error:
            waiting.put(error)
        waiting.put(None)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(readers)]
    for thread in threads:
        thread.start()
    try:
        while readers:
            if (item := waiting.get()) is None:
                readers -= 1
            elif isinstance(item, BaseException):
                raise item
            else:
                yield item
    finally:
        over.set()
        while readers and any(thread.is_alive() for thread in threads):
            with suppress(queue.Empty):
                waiting.get(timeout=0.05)
