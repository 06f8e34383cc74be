"""The model and the judge behind the chat: loaded in the background, and asked from any thread."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.metrics.geometry import is_geometric
from drive_leo.evaluation.metrics.verdicts import GEOMETRY_RULE, is_right
from drive_leo.inference.interface import Encoded, Engine, Query
from drive_leo.scenes import MAX_TEXT_LENGTH, Scene

from ..background import Loading

News = dict[str, Any]
"""What has changed about a turn of the chat, which the page holds. Times are in seconds."""


class Assistant:
    def __init__(
        self,
        name: str,
        load_model: Callable[[], Engine],
        load_judge: Callable[[], Judge | None],
        after: threading.Event,
    ) -> None:
        self.name = name
        self.model = Loading(load_model, after)
        # Loads take turns, and the chat needs the model first.
        self.judge = Loading(load_judge, self.model.settled)
        self._askers: set[int] = set()
        self._seen: WeakValueDictionary[int, object] = WeakValueDictionary()

    @property
    def working(self) -> bool:
        return bool(self._askers)

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """Waits for the model, and counts the thread as at work on it."""
        self.model.settled.wait()
        if (model := self.model.value) is None:
            raise DriveLeoError(f"There is no model to ask. {self.model.error}")
        self._askers.add(asker := threading.get_ident())
        try:
            yield model
        finally:
            self._askers.discard(asker)

    def reply(
        self, scene: Scene, query: Query, references: Sequence[str] = ()
    ) -> Generator[News, None, None]:
        """Run it on one thread. Closing it stops the work."""
        _refuse_bad_text(query.question)
        if self.model.under_way:
            yield {"stage": "loading"}
        with self.engine() as model:
            started, text, reasoning = perf_counter(), "", ""
            _refuse_overrun(model, scene, query)
            yield {"stage": "waiting" if len(self._askers) > model.concurrency else "encoding"}
            encoded = model.encode(scene)
            spent = None if self._seen_before(encoded) else perf_counter() - started
            yield {"stage": "answering", "encode_time": spent, "answer": "", "reasoning": ""}
            with closing(model.generate(encoded, query)) as answers:
                for count, answer in enumerate(answers):
                    news: News = {
                        "answer": answer.text,
                        "cut_short": answer.cut_short,
                        "refused": answer.refused,
                    }
                    if not count:
                        news["first_token_time"] = perf_counter() - started
                    # Reasoning may run to thousands of tokens, so only what is new of it is sent.
                    if more := (answer.reasoning or "")[len(reasoning) :]:
                        news["more_reasoning"] = more
                    text, reasoning = answer.text, reasoning + more
                    yield news
            yield {"total_time": perf_counter() - started}
            if references:
                yield self._verdict(query.question, tuple(references), text, len(scene.frames))

    def _seen_before(self, encoded: Encoded) -> bool:
        """An engine that keeps scenes hands back the same prefix for one that it has kept."""
        kept = getattr(encoded, "prefix", encoded)
        seen = id(kept) in self._seen
        self._seen[id(kept)] = kept
        return seen

    def _verdict(self, question: str, references: tuple[str, ...], answer: str, frames: int) -> News:
        if is_geometric(question, references):
            correct = is_right(question, references, answer, frames)
            return {"verdict": {"correct": correct, "probability": None, "by": GEOMETRY_RULE}}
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


def _refuse_overrun(model: Engine, scene: Scene, query: Query) -> None:
    """The model would refuse it too, but only after the wait for encoding."""
    view, asked = model.view(scene), model.count_tokens(query)
    longest = model.describe()["decoding"]["max_new_tokens"]
    if view.tokens + asked + longest > view.context:
        text = "chat" if query.history else "question"
        raise DriveLeoError(
            f"The scene takes {view.tokens:,} tokens, the {text} {asked:,} "
            f"and the answer up to {longest:,}, which is over the context of {view.context:,}; "
            f"shorten the question{' or start a new chat' if query.history else ''}."
        )
