"""What every model offers its callers: encode a scene once, then ask about it. No torch here."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from drive_leo.errors import DriveLeoError
from drive_leo.prompts.frames import AnyFrame
from drive_leo.views import SceneView

Item = TypeVar("Item")
Done = TypeVar("Done")

Exchange = tuple[str, str]
"""An earlier question and its answer."""


@dataclass(frozen=True)
class Query:
    """A question that follows earlier turns. Wherever one is taken, a string is a first question."""

    question: str
    history: tuple[Exchange, ...] = ()


def as_query(query: str | Query) -> Query:
    return Query(query) if isinstance(query, str) else query


def as_question(query: str | Query) -> Query:
    """A query that is about to be asked, and so may not be empty."""
    if not (query := as_query(query)).question.strip():
        raise DriveLeoError("The question is empty; type one.")
    return query


@dataclass(frozen=True)
class Decoding:
    """How one call decodes. What is left unset is the model's own. An answer ends before any of `stop`."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answer:
    """`yes_probability` is P(yes) / (P(yes) + P(no)) at the first token, for a yes-or-no answer only.

    `prompt_tokens` counts the frames, history and question, and `tokens` what was written.
    `confidence` is the geometric mean of the written tokens' probabilities. `refused` says that an
    endpoint's model declined.
    """

    text: str
    yes_probability: float | None = None
    cut_short: bool = False
    prompt_tokens: int = field(default=0, compare=False, repr=False)
    tokens: int = field(default=0, compare=False, repr=False)
    confidence: float | None = field(default=None, compare=False, repr=False)
    refused: bool = field(default=False, repr=False)
    ids: tuple[int, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        return self.text


class Encoded(Protocol):
    """A scene as the model holds it. It never changes, so threads may share it."""

    @property
    def nbytes(self) -> int: ...


class Engine(ABC):
    """What `load_engine` gives. Call it from any number of threads, with no cache, lock or queue of yours.

    Methods take all of a scene's frames, and choose among them by the model's settings. No frames at all is
    the blind prompt. `settings` holds any of `frames`, `max_tiles` and `system_prompt`, for that scene alone.
    """

    concurrency = 1
    """How many scenes at once keep it busy."""
    remote = False
    """It asks a server, whose weights and context cannot be seen, and which gives no `log_prob`."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """All that decides an answer, as JSON: `model`, `weights` (a fingerprint), `prompt`, `decoding`."""

    @abstractmethod
    def view(self, frames: Sequence[AnyFrame], *, settings: Mapping[str, Any] | None = None) -> SceneView:
        """Runs no network, and reads only the images' headers."""

    @abstractmethod
    def count_tokens(self, query: str | Query) -> int:
        """The tokens that a question and its history add to the scene's."""

    @abstractmethod
    def encode(
        self,
        frames: Sequence[AnyFrame],
        *,
        last_only: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> Encoded:
        """With `last_only`, keep the last chosen moment alone, with the tiles that it had."""

    @abstractmethod
    def generate(
        self, scene: Encoded, query: str | Query, decoding: Decoding | None = None
    ) -> Generator[Answer, None, None]:
        """Yield the answer so far, once a token; the last is what `answer` gives. Closing it stops the work.

        Each text starts with the one before it. A question that cannot be asked raises at the first `next`.
        """

    def answer(
        self, scene: Encoded, queries: Sequence[str | Query], decoding: Decoding | None = None
    ) -> list[Answer]:
        """Answer independent questions; each gets what it would get alone."""
        return [list(self.generate(scene, query, decoding))[-1] for query in queries]

    @abstractmethod
    def yes_probabilities(self, scene: Encoded, queries: Sequence[str | Query]) -> list[float]:
        """P(yes) / (P(yes) + P(no)) at the first token, whatever the answer would be, with no decoding."""

    @abstractmethod
    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        """The natural log of each answer's probability, summed over its tokens and the end token."""


_thread = threading.local()


def abandoned() -> threading.Event:
    """Set once nobody wants what this thread is doing for `overlapped`. An engine then drops its calls."""
    event: threading.Event = getattr(_thread, "abandoned", None) or threading.Event()
    return event


def overlapped(
    engine: Engine, work: Callable[[Item], Done], items: Iterable[Item], *, ordered: bool = True
) -> Generator[Done, None, None]:
    """`map`, with as many items under way as keep the engine busy. Closing it abandons those.

    Unless `ordered`, each result comes as soon as it is there.
    """
    if (width := engine.concurrency) == 1:
        yield from map(work, items)
        return
    gone = threading.Event()
    pool = ThreadPoolExecutor(width, initializer=setattr, initargs=(_thread, "abandoned", gone))
    running: deque[Future[Done]] = deque()

    def results(keeping: int) -> Iterator[Done]:
        while running:
            due = [running[0]] if ordered else running
            done = wait(due, None if len(running) > keeping else 0, FIRST_COMPLETED).done
            if not done:
                return
            # A failure goes last, so that it costs no result that is there already.
            for future in sorted(
                (each for each in due if each in done), key=lambda each: bool(each.exception())
            ):
                running.remove(future)
                yield future.result()

    try:
        for item in items:
            running.append(pool.submit(work, item))
            # In order, one slow item would otherwise leave the others' places empty.
            yield from results(width * (1 + ordered) - 1)
        yield from results(0)
    finally:
        gone.set()
        pool.shutdown(wait=False, cancel_futures=True)
