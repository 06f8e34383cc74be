"""What every model offers its callers: encode a scene once, then ask about it. No torch here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from drive_leo.scenes import Frame
from drive_leo.views import Box, FrameView, SceneView

__all__ = ["Answer", "Box", "Encoded", "Exchange", "FrameView", "Predictor", "Query", "SceneView"]

Exchange = tuple[str, str]
"""An earlier question and its answer."""


@dataclass(frozen=True)
class Query:
    """A question that follows earlier turns. Wherever one is taken, a string is a first question."""

    question: str
    history: tuple[Exchange, ...] = ()


@dataclass(frozen=True)
class Answer:
    """`yes_probability` is P(yes) / (P(yes) + P(no)) at the first token, for a yes-or-no answer only."""

    text: str
    yes_probability: float | None = None
    cut_short: bool = False


class Encoded(Protocol):
    """A scene as the model holds it. It never changes, so threads may share it."""

    @property
    def nbytes(self) -> int: ...


class Predictor(Protocol):
    """Methods take all of a scene's frames, and choose among them by the model's settings.

    No frames at all is the blind prompt. A question that overruns the context raises DriveLeoError.
    """

    def describe(self) -> dict[str, Any]:
        """All that decides an answer, as JSON: `model`, `weights` (a fingerprint), `prompt`, `decoding`."""

    def view(self, frames: Sequence[Frame]) -> SceneView:
        """Runs no network, and reads only the images' headers."""

    def count_tokens(self, query: str | Query) -> int:
        """The tokens that a question and its history add to the scene's."""

    def encode(self, frames: Sequence[Frame], *, last_only: bool = False) -> Encoded:
        """With `last_only`, keep the last chosen moment alone, with the tiles that it had."""

    def answer(self, scene: Encoded, queries: Sequence[str | Query]) -> list[Answer]:
        """Answer independent questions together; each gets what it would get alone."""

    def stream(self, scene: Encoded, query: str | Query) -> Iterator[str]:
        """Yield the answer so far, once a token. Closing the iterator stops the work."""

    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        """The natural log of each answer's probability, summed over its tokens and the end token."""
