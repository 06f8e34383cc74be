"""The model and the judge behind the chat: loaded in the background, and asked from any thread."""

import logging
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from time import perf_counter
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.inference.interface import Encoded, Engine, Query
from drive_leo.progress import notify
from drive_leo.scenes import MAX_TEXT_LENGTH, Frame

Thing = TypeVar("Thing")

News = dict[str, Any]
"""What has changed about a turn of the chat, which the page holds. Times are in seconds."""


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


class Assistant:
    def __init__(
        self, name: str, load_model: Callable[[], Engine], load_judge: Callable[[], Judge | None]
    ) -> None:
        self.name = name
        self.model = Loading(load_model)
        # Loads take turns, and the chat needs the model first.
        self.judge = Loading(load_judge, after=self.model.settled)
        self._askers: set[int] = set()
        self._seen: WeakValueDictionary[int, Encoded] = WeakValueDictionary()

    @property
    def working(self) -> bool:
        return bool(self._askers)

    def reply(
        self, frames: Sequence[Frame], query: Query, references: Sequence[str] = ()
    ) -> Generator[News, None, None]:
        """Run it on one thread. Closing it stops the work."""
        _refuse_bad_text(query.question)
        if not self.model.settled.is_set():
            yield {"stage": "loading"}
            self.model.settled.wait()
        if (model := self.model.value) is None:
            raise DriveLeoError(f"There is no model to ask. {self.model.error}")
        self._askers.add(asker := threading.get_ident())
        try:
            started, text = perf_counter(), ""
            _refuse_overrun(model, frames, query)
            yield {"stage": "waiting" if len(self._askers) > model.concurrency else "encoding"}
            encoded = model.encode(frames)
            spent = None if self._seen_before(encoded) else perf_counter() - started
            yield {"stage": "answering", "encode_time": spent}
            with closing(model.generate(encoded, query)) as answers:
                for count, answer in enumerate(answers):
                    first = {} if count else {"first_token_time": perf_counter() - started}
                    text = answer.text
                    yield {"answer": text, "cut_short": answer.cut_short, "refused": answer.refused} | first
            yield {"total_time": perf_counter() - started}
            if references:
                yield self._verdict(query.question, references, text)
        finally:
            self._askers.discard(asker)

    def _seen_before(self, encoded: Encoded) -> bool:
        """An engine hands a scene that it has kept back as the same object."""
        seen = id(encoded) in self._seen
        self._seen[id(encoded)] = encoded
        return seen

    def _verdict(self, question: str, references: Sequence[str], answer: str) -> News:
        if (judge := self.judge.value) is None:
            return {}
        try:
            (verdict,) = judge.verdicts([(question, references, answer)])
        except DriveLeoError as error:
            return {"note": f"No verdict: {error}"}
        if verdict.unreadable:
            return {"note": "No verdict: the judge’s reply could not be read."}
        probability = verdict.probability if judge.gives_probabilities else None
        return {"verdict": {"correct": verdict.correct, "probability": probability, "by": judge.label}}


def _refuse_bad_text(question: str) -> None:
    if not question.strip():
        raise DriveLeoError("The question is empty; type one first.")
    if len(question) > MAX_TEXT_LENGTH:
        raise DriveLeoError(
            f"The question has {len(question):,} characters and the limit is {MAX_TEXT_LENGTH:,}; shorten it."
        )


def _refuse_overrun(model: Engine, frames: Sequence[Frame], query: Query) -> None:
    """The model would refuse it too, but only after the wait for encoding."""
    view, asked = model.view(frames), model.count_tokens(query)
    longest = model.describe()["decoding"]["max_new_tokens"]
    if view.tokens + asked + longest > view.context:
        text = "chat" if query.history else "question"
        raise DriveLeoError(
            f"The scene takes {view.tokens:,} tokens, the {text} {asked:,} "
            f"and the answer up to {longest:,}, which is over the context of {view.context:,}; "
            f"shorten the question{' or start a new chat' if query.history else ''}."
        )
