"""The model behind the chat: loads it in the background, encodes a scene once, and answers in turn."""

import logging
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter
from typing import Generic, TypeVar

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.evaluation.judge import Judge
from drive_leo.inference.interface import Encoded, Predictor, Query
from drive_leo.progress import notify
from drive_leo.scenes import Frame

from .chat import Turn

CACHE_MEGABYTES = 2048
MAX_CACHED_SCENES = 64

Thing = TypeVar("Thing")


def explain(error: Exception) -> str:
    """One line for the page. What was not foreseen also leaves its traceback in the terminal."""
    if isinstance(error, DriveLeoError):
        return str(error)
    logging.getLogger(__name__).error("Unexpected error", exc_info=error)
    return f"{type(error).__name__}: {first_line(error)}"


class Loading(Generic[Thing]):
    """Something slow that is made on a thread of its own, and that may fail without ending the server."""

    def __init__(self, load: Callable[[], Thing], after: threading.Event | None = None) -> None:
        self.value: Thing | None = None
        self.error = ""
        self.settled = threading.Event()
        threading.Thread(target=self._run, args=(load, after), daemon=True).start()

    def _run(self, load: Callable[[], Thing], after: threading.Event | None) -> None:
        if after:
            after.wait()
        try:
            self.value = load()
        except Exception as error:
            self.error = explain(error)
            notify(self.error)
        finally:
            self.settled.set()


class EncodedScenes:
    """Drops the least recently used. The newest stays whatever its size, as it is in memory anyway."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._scenes: OrderedDict[tuple[Frame, ...], Encoded] = OrderedDict()

    def get(self, frames: tuple[Frame, ...]) -> Encoded | None:
        if frames in self._scenes:
            self._scenes.move_to_end(frames)
        return self._scenes.get(frames)

    def put(self, frames: tuple[Frame, ...], encoded: Encoded) -> None:
        self._scenes[frames] = encoded
        while len(self._scenes) > MAX_CACHED_SCENES or (
            len(self._scenes) > 1 and sum(scene.nbytes for scene in self._scenes.values()) > self._max_bytes
        ):
            self._scenes.popitem(last=False)


class Assistant:
    """One thread runs the model for every browser, so memory is that of one question at a time."""

    def __init__(
        self,
        name: str,
        load_model: Callable[[], Predictor],
        load_judge: Callable[[], Judge | None] = lambda: None,
        cache_megabytes: float = CACHE_MEGABYTES,
    ) -> None:
        self.name = name
        self.model = Loading(load_model)
        # One after the other: transformers' lazy imports and its loader are not safe across threads.
        self.judge = Loading(load_judge, after=self.model.settled)
        self._encoded = EncodedScenes(int(cache_megabytes * 2**20))
        self._turns: queue.SimpleQueue[Turn | None] = queue.SimpleQueue()
        self._closed = self.working = False
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, turn: Turn) -> None:
        self._turns.put(turn)

    def close(self) -> None:
        self._closed = True
        self._turns.put(None)

    def _work(self) -> None:
        while turn := self._turns.get():
            self.model.settled.wait()
            self.working = True
            try:
                if self._closed:
                    turn.update("stopped")
                if not turn.finished.is_set():
                    self._answer(turn)
            except Exception as error:
                turn.error = explain(error)
                turn.update("failed")
            self.working = False

    def _answer(self, turn: Turn) -> None:
        if (model := self.model.value) is None:
            raise DriveLeoError(f"There is no model to ask. {self.model.error}")
        started = perf_counter()
        frames, query = turn.scene.frames, turn.query()
        longest = model.describe()["decoding"]["max_new_tokens"]
        _refuse_overrun(model, frames, query, longest)
        if (encoded := self._encoded.get(frames)) is None:
            turn.update("encoding")
            encoded = model.encode(frames)
            self._encoded.put(frames, encoded)
            turn.encode_time = perf_counter() - started
        if not turn.update("answering"):
            return
        for count, answer in enumerate(model.stream(encoded, query), 1):
            if count == 1:
                turn.first_token_time = perf_counter() - started
            # The end token adds no text.
            turn.cut_short = count == longest and answer != turn.answer
            if self._closed or not turn.update("answering", answer):
                turn.update("stopped")
                return
        turn.total_time = perf_counter() - started
        if (judge := self.judge.value) and turn.own and turn.own.answers:
            turn.verdict = judge.verdicts([(turn.question, turn.own.answers, turn.answer)])[0]
        turn.update("done")


def _refuse_overrun(model: Predictor, frames: tuple[Frame, ...], query: Query, longest: int) -> None:
    """The model would refuse it too, but only after the wait for encoding."""
    view, asked = model.view(frames), model.count_tokens(query)
    if view.tokens + asked + longest > view.context:
        text = "chat" if query.history else "question"
        raise DriveLeoError(
            f"The scene takes {view.tokens:,} tokens, the {text} {asked:,} "
            f"and the answer up to {longest:,}, which is over the context of {view.context:,}; "
            f"shorten the question{' or start a new chat' if query.history else ''}."
        )
