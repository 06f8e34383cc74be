"""drive-leo's side. It uses only calls that the first release has too, so that it can time that one."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import drive_leo
from drive_leo.inference import interface
from drive_leo.inference.interface import Query
from drive_leo.inference.loading import load_predictor
from drive_leo.scenes import Frame


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _written(answers: Iterable[Any]) -> dict[str, Any]:
    answers = list(answers)
    return {"texts": [each.text for each in answers], "full_length": all(each.cut_short for each in answers)}


class Leo:
    def __init__(self, model: str, **options: Any) -> None:
        self.predictor = load_predictor(model, device="cpu", warn_untrained=False, **options)
        self.scenes: list[Any] = []

    def package(self) -> str:
        return str(drive_leo.__path__[0])

    def _encode(self, paths: list[str]) -> Any:
        return self.predictor.encode([Frame(path, float(second)) for second, path in enumerate(paths)])

    def conversation(self, paths: list[str], questions: list[str], follow_up: str) -> dict[str, Any]:
        scene, encoding = _timed(partial(self._encode, paths))
        (first,), alone = _timed(partial(self.predictor.answer, scene, questions[:1]))
        query = Query(follow_up, ((questions[0], first.text),))
        (second,), following = _timed(partial(self.predictor.answer, scene, [query]))
        answers, together = _timed(partial(self.predictor.answer, scene, questions))
        seconds = {"clip": encoding + together, "first_answer": encoding + alone, "follow_up": following}
        return {"seconds": seconds, **_written([*answers, second])}

    def clip(self, paths: list[str], questions: list[str]) -> dict[str, Any]:
        answers, seconds = _timed(lambda: self.predictor.answer(self._encode(paths), questions))
        return {"seconds": seconds, **_written(answers)}

    def hold(self, paths: list[str]) -> None:
        self.scenes.append(self._encode(paths))

    def decoding(self, questions: list[list[str]]) -> dict[str, Any]:
        """Each list of questions is asked of a copy of a held scene, which the engine takes for a new one."""
        scenes = [replace(self.scenes[n % len(self.scenes)]) for n in range(len(questions))]
        each = partial(interface.overlapped, self.predictor) if hasattr(interface, "overlapped") else map
        pairs = zip(scenes, questions, strict=True)
        answers, seconds = _timed(lambda: list(each(lambda pair: self.predictor.answer(*pair), pairs)))
        return {"seconds": seconds, **_written(answer for some in answers for answer in some)}


if __name__ == "__main__":
    side = Leo(**json.loads(sys.argv[1]))
    for name, arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(side, name)(**arguments)), flush=True)
