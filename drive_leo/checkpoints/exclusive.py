"""One thread at a time builds a network.

While they build one, transformers and accelerate change torch for the whole process: its default dtype, its
initialisers, and where new parameters go. Two at once fail, or leave those changes behind for good.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()


@contextmanager
def _building_alone() -> Iterator[None]:
    with _LOCK:
        yield
