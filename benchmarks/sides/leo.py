"""drive-leo's side."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.inference.interface import Query
from drive_leo.inference.loading import load_engine
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.scenes import Frame


def _written(answers: Iterable[Any]) -> dict[str, Any]:
    answers = list(answers)
    return {"texts": [each.text for each in answers], "full_length": all(each.cut_short for each in answers)}


class Leo:
    """With the `dtype` "unpacked", its weights are held in 32 bits."""

    def __init__(self, model: str, settings: dict[str, Any], dtype: str, clock: str) -> None:
        self._clock = getattr(time, clock)
        self.engine, self._loading = self._timed(
            lambda: (
                SceneEngine(load_model(resolve_model(model, settings)), model)
                if dtype == "unpacked"
                else load_engine(model, device="cpu", warn_untrained=False, settings=settings, dtype=dtype)
            )
        )

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        start = self._clock()
        return work(), self._clock() - start

    def totals(self) -> dict[str, float]:
        return {"loading": self._loading, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}

    def _encode(self, paths: list[str]) -> Any:
        return self.engine.encode([Frame(path, float(second)) for second, path in enumerate(paths)])

    def conversation(self, paths: list[str], questions: list[str], follow_up: str) -> dict[str, Any]:
        scene, encoding = self._timed(partial(self._encode, paths))
        (first,), alone = self._timed(partial(self.engine.answer, scene, questions[:1]))
        query = Query(follow_up, ((questions[0], first.text),))
        (second,), following = self._timed(partial(self.engine.answer, scene, [query]))
        answers, together = self._timed(partial(self.engine.answer, scene, questions))
        seconds = {"clip": encoding + together, "first_answer": encoding + alone, "follow_up": following}
        return {"seconds": seconds, **_written([*answers, second])}


if __name__ == "__main__":
    side = Leo(**json.loads(sys.argv[1]))
    for name, arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(side, name)(**arguments)), flush=True)
