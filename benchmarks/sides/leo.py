"""drive-leo's side."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from drive_leo.inference.interface import Query
from drive_leo.inference.loading import load_engine
from drive_leo.scenes import Frame


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _written(answers: Iterable[Any]) -> dict[str, Any]:
    answers = list(answers)
    return {"texts": [each.text for each in answers], "full_length": all(each.cut_short for each in answers)}


class Leo:
    def __init__(self, model: str, **options: Any) -> None:
        self.engine = load_engine(model, device="cpu", warn_untrained=False, **options)

    def _encode(self, paths: list[str]) -> Any:
        return self.engine.encode([Frame(path, float(second)) for second, path in enumerate(paths)])

    def conversation(self, paths: list[str], questions: list[str], follow_up: str) -> dict[str, Any]:
        scene, encoding = _timed(partial(self._encode, paths))
        (first,), alone = _timed(partial(self.engine.answer, scene, questions[:1]))
        query = Query(follow_up, ((questions[0], first.text),))
        (second,), following = _timed(partial(self.engine.answer, scene, [query]))
        answers, together = _timed(partial(self.engine.answer, scene, questions))
        seconds = {"clip": encoding + together, "first_answer": encoding + alone, "follow_up": following}
        return {"seconds": seconds, **_written([*answers, second])}


if __name__ == "__main__":
    side = Leo(**json.loads(sys.argv[1]))
    for name, arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(side, name)(**arguments)), flush=True)
