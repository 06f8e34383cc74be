"""An engine's `encode` and `generate` for a Predictor that has only `stream`. No torch here."""

import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from drive_leo.inference.interface import Answer, Encoded, Engine, Predictor, Query
from drive_leo.recent import Recent
from drive_leo.scenes import Frame

_MAX_SCENES = 64


@dataclass(frozen=True)
class _Held:
    scene: Encoded
    nbytes: int


class PlainEngine:
    """Runs one call at a time, and keeps the scenes last used."""

    concurrency = 1

    def __init__(self, predictor: Predictor, cache_megabytes: float) -> None:
        self._predictor = predictor
        self.describe, self.view = predictor.describe, predictor.view
        self.count_tokens = predictor.count_tokens
        self._scenes: Recent[tuple[Frame, ...], _Held] = Recent(cache_megabytes * 2**20, _MAX_SCENES)
        self._turn = threading.Lock()

    def encode(self, frames: Sequence[Frame]) -> Encoded:
        with self._turn:
            if (held := self._scenes.get(tuple(frames))) is None:
                scene = self._predictor.encode(frames)
                self._scenes.put(tuple(frames), held := _Held(scene, scene.nbytes))
            return held

    def generate(self, scene: Any, query: str | Query) -> Generator[Answer, None, None]:
        longest, before = self.describe()["decoding"]["max_new_tokens"], ""
        with self._turn:
            for count, text in enumerate(self._predictor.stream(scene.scene, query), 1):
                # The end token adds no text.
                yield Answer(text, cut_short=count == longest and text != before, tokens=count)
                before = text


def as_engine(predictor: Predictor, cache_megabytes: float) -> Engine | PlainEngine:
    """Asks the class, since a wrapper that passes unknown names on still wants its own `stream` called."""
    if hasattr(type(predictor), "generate"):
        return cast(Engine, predictor)
    return PlainEngine(predictor, cache_megabytes)
