"""What every model offers its callers: encode a scene once, then ask about it. No torch here."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, Protocol, TypeVar

from drive_leo.errors import DriveLeoError
from drive_leo.prompts.frames import AnyFrame
from drive_leo.scenes import Scene
from drive_leo.spec import Settings, validated
from drive_leo.views import SceneView

Item = TypeVar("Item")
Done = TypeVar("Done")
Chosen = TypeVar("Chosen", bound=Settings)

MOST_LOGPROBS = 20
Shown = Scene | Sequence[AnyFrame]
Exchange = tuple[str, str]
"""An earlier question and its answer."""


@dataclass(frozen=True)
class Query:
    """A question that follows earlier turns. Wherever one is taken, a string is a first question.

    Under one seed, queries that differ in `draw` alone are independent samples.
    """

    question: str
    history: tuple[Exchange, ...] = ()
    draw: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.question, str):
            raise DriveLeoError("A question is not text; give a string, or a list of strings.")
        if not isinstance(self.history, tuple | list) or not all(map(_is_exchange, self.history)):
            raise DriveLeoError(
                "A Query's history is pairs of texts, as in [('Is it red?', 'No.')]; give those."
            )
        if not isinstance(self.draw, Integral):
            raise DriveLeoError(f"A Query's draw is {self.draw!r}; give a whole number.")
        object.__setattr__(self, "history", tuple(map(tuple, self.history)))


def _is_exchange(turn: object) -> bool:
    return isinstance(turn, tuple | list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)


def frames_in(scene: Shown) -> Sequence[AnyFrame]:
    return scene.frames if isinstance(scene, Scene) else scene


def as_query(query: str | Query) -> Query:
    return Query(query) if isinstance(query, str) else query


def as_question(query: str | Query) -> Query:
    """A query that is about to be asked, and so may not be empty."""
    if not (query := as_query(query)).question.strip():
        raise DriveLeoError("The question is empty; type one.")
    return query


@dataclass(frozen=True)
class Decoding:
    """How one call decodes. What is left unset is the model's own. An answer ends before any of `stop`.

    `max_new_tokens` caps reasoning too. `logprobs` asks for each token's, and for so many of the likeliest.
    """

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None

    def __post_init__(self) -> None:
        if self.logprobs is not None and not 0 <= self.logprobs <= MOST_LOGPROBS:
            raise DriveLeoError(f"logprobs is {self.logprobs}; give 0 to {MOST_LOGPROBS}.")


class LogProb(NamedTuple):
    """A written token and the likeliest ones in its place, as the model has them at temperature 1."""

    text: str
    log_prob: float
    top: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class Answer:
    """`text` is without the `reasoning`, and has its boxes in pixels; `written` is all, as it was written.

    That has the tag that opens a thought even where the prompt supplied it.
    `yes_probability` is P(yes) / (P(yes) + P(no)) at the text's first token, for a yes-or-no answer only.
    `prompt_tokens` counts the frames, history and question, and `tokens` what was written: the `ids`, which
    hold the end token. `confidence` is the geometric mean of their probabilities. `refused` says that an
    endpoint's model declined.
    """

    text: str
    yes_probability: float | None = None
    cut_short: bool = False
    prompt_tokens: int = field(default=0, compare=False, repr=False)
    tokens: int = field(default=0, compare=False, repr=False)
    confidence: float | None = field(default=None, compare=False, repr=False)
    refused: bool = field(default=False, repr=False)
    reasoning: str | None = field(default=None, repr=False)
    written: str = field(default="", compare=False, repr=False)
    ids: tuple[int, ...] = field(default=(), compare=False, repr=False)
    logprobs: tuple[LogProb, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        return self.text


def capped(given: Mapping[str, Any]) -> dict[str, Any]:
    """A limit that the caller sets holds for reasoning too."""
    return {"reasoning_tokens": 0, **given} if "max_new_tokens" in given else dict(given)


def overridden(settings: Chosen, given: Mapping[str, Any]) -> Chosen:
    checked = validated(Settings, given, "This call")
    return settings.model_copy(update={key: getattr(checked, key) for key in given})


class Encoded(Protocol):
    """A scene as the model holds it. It never changes, so threads may share it."""

    @property
    def nbytes(self) -> int: ...


class Engine(ABC):
    """What `load_engine` gives. Call it from any number of threads, with no cache, lock or queue of yours.

    Methods take a whole Scene, whose state and system prompt then apply, or bare frames, and choose among the
    frames by the model's settings. No frames at all is the blind prompt. Their `settings` holds any of
    `frames`, `max_tiles`, `system_prompt`, `think` and `frame_times`, for that scene alone.
    """

    settings: Settings
    seed: int | None = None
    """The one that it was loaded with. With none here or in the call, each question draws afresh."""
    concurrency = 1
    """How many scenes at once keep it busy."""
    remote = False
    """It asks a server, whose weights and context cannot be seen, and which gives no `log_prob`."""

    def settings_for(self, decoding: Decoding | None) -> Settings:
        """One question's: the model's own, under the call's."""
        given = {
            key: value
            for key in ("max_new_tokens", "temperature", "top_p", "seed")
            if (value := getattr(decoding, key, None)) is not None
        }
        given.setdefault("seed", secrets.randbits(32) if self.seed is None else self.seed)
        return overridden(self.settings, capped(given))

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """All that decides an answer, as JSON: `model`, `weights` (a fingerprint), `prompt`, `decoding`."""

    @abstractmethod
    def view(self, scene: Shown, *, settings: Mapping[str, Any] | None = None) -> SceneView:
        """Runs no network, and reads only the images' headers."""

    @abstractmethod
    def count_tokens(self, query: str | Query) -> int:
        """The tokens that a question and its history add to the scene's."""

    @abstractmethod
    def encode(
        self,
        scene: Shown,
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

        Text and reasoning only grow. A question that cannot be asked raises at the first `next`.
        """

    def answer(
        self, scene: Encoded, queries: Sequence[str | Query], decoding: Decoding | None = None
    ) -> list[Answer]:
        """Answer independent questions; each gets what it would get alone."""
        return [list(self.generate(scene, query, decoding))[-1] for query in queries]

    def answer_all(
        self, asked: Sequence[tuple[Encoded, Sequence[str | Query]]], decoding: Decoding | None = None
    ) -> list[list[Answer]]:
        """`answer` for several scenes. Ours takes them in at once, so its batches are the same every time."""
        return [self.answer(scene, queries, decoding) for scene, queries in asked]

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
