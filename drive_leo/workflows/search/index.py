"""The index: each picture's vectors, in two files that only grow, and the work of adding to them."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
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

Vectors = NDArray[np.float16]
Item = TypeVar("Item")

DEFAULT_INDEX_MODEL = "google/siglip2-base-patch16-224"

_UNCHANGED_LEVELS = 6
"""Of 255: what any 2×2 block of a view may differ by: more than a camera's noise, and less than a lamp."""


class Index:
    """`NAME.vectors` holds [pictures, regions, width] numbers, and `NAME.keys` says which picture each is."""

    def __init__(self, folder: Path, description: Mapping[str, Any]) -> None:
        stem, regions, width = folder / description["identity"], description["regions"], description["width"]
        self._vectors, self._keys = stem.with_suffix(".vectors"), stem.with_suffix(".keys")
        self._shape, self._bytes = (regions, width), 2 * regions * width

    def __len__(self) -> int:
        """What a kill left half written does not count."""
        if not (self._keys.is_file() and self._vectors.is_file()):
            return 0
        return min(self._keys.stat().st_size // 8, self._vectors.stat().st_size // self._bytes)

    def rows(self, keys: Keys) -> NDArray[np.intp]:
        """Where each key's vectors are, or -1."""
        if not len(self):
            return np.full(keys.shape, -1, np.intp)
        own = np.fromfile(self._keys, "<i8", len(self))
        order = np.argsort(own, kind="stable")
        rows = order[np.searchsorted(own, keys, sorter=order).clip(max=len(own) - 1)]
        return np.where(own[rows] == keys, rows, -1)

    def vectors(self) -> Vectors:
        """Mapped, so that the system's cache holds them once for all processes."""
        shape = (len(self), *self._shape)
        return np.memmap(self._vectors, "<f2", "c", shape=shape) if shape[0] else np.zeros(shape, np.float16)

    def add(self, keys: Keys, vectors: Vectors) -> None:
        """The vectors are on the disk before their keys vouch for them."""
        count = len(self)
        self._keys.parent.mkdir(exist_ok=True)
        for path, values in ((self._vectors, vectors.astype("<f2")), (self._keys, keys.astype("<i8"))):
            with writing_to(path), path.open("ab") as file:
                file.truncate(count * values[0].nbytes)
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
    vectors: Vectors | None = None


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
        fresh = {
            view: place for _, views in batch for place, view in enumerate(views) if view.vectors is None
        }
        made = embedder.embed_views([view.pixels for view in fresh], list(fresh.values())) if fresh else []
        for view, vectors in zip(fresh, made, strict=True):
            view.vectors = vectors
        joined = [np.concatenate([view.vectors for view in views]) for _, views in batch]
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
