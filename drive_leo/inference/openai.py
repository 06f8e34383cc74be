"""The Engine for `openai:` models: any OpenAI-compatible endpoint, on the frames that ours would get."""

import base64
import io
import math
import os
import re
import statistics
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import Field, Json

from drive_leo.endpoint import PREFIX, Endpoint, EndpointError, Messages, Odds, Reply
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import (
    MOST_LOGPROBS,
    Answer,
    Decoding,
    Encoded,
    Engine,
    LogProb,
    Query,
    Shown,
    abandoned,
    as_question,
    capped,
    frames_in,
    overlapped,
)
from drive_leo.inference.writing import described, for_scene
from drive_leo.media.images import Picture, read_image
from drive_leo.prompts.frames import choose_frames, frame_labels, moments, state_text
from drive_leo.reasoning import CLOSING, OPENING, split_reasoning
from drive_leo.scenes import Frame, Scene
from drive_leo.spec import Settings, validated
from drive_leo.storage.digests import content_digest
from drive_leo.views import FrameView, SceneView

_ENDPOINTS_AFFAIR = ("max_tiles", "feature_cache")
_UNKNOWN_CONTEXT = 1_000_000
"""An endpoint does not state its context, and refuses what overruns it."""
_DRAWS_APART = 0x9E3779B1
"""So that a seed's second draw is not the next seed's first."""
_OWN_FIELDS = {"model", "messages", "stream", "n"}


class EndpointSettings(Settings):
    """`extra_body` holds more fields for each request, as a mapping or as JSON."""

    extra_body: dict[str, Any] | Json[dict[str, Any]] = Field(default_factory=dict)


@dataclass(frozen=True)
class _Opening:
    """What precedes every question: the system prompt, each frame's label and data URL, and the state."""

    system_prompt: str = ""
    frames: tuple[tuple[str, str], ...] = ()
    state: str = ""
    think: bool | None = None

    @property
    def nbytes(self) -> int:
        return sum(len(url) for _, url in self.frames)

    def messages(self, query: str | Query) -> list[dict[str, Any]]:
        query = as_question(query)
        said = [*(text for exchange in query.history for text in exchange), query.question]
        said[0] = self.state + said[0]
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(said)
        ]
        parts: list[dict[str, Any]] = []
        for label, url in self.frames:
            parts += [{"type": "text", "text": f"{label}: "}] if label else []
            parts.append({"type": "image_url", "image_url": {"url": url}})
        if parts:
            messages[0]["content"] = [*parts, {"type": "text", "text": said[0]}]
        system = {"role": "system", "content": self.system_prompt}
        return [system, *messages] if self.system_prompt else messages


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content).decode()}"


def _as_png(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=3, icc_profile=None)
    return _data_url(content.getvalue(), "png")


@lru_cache(maxsize=64)
def _file_url(path: str, _content: str | None) -> str:
    """The pixels that ours would read: the file itself, unless it needs converting or carries metadata."""
    upright = read_image(path)
    with Image.open(path) as image:
        plain = image.mode == "RGB" and not image.getexif() and "xmp" not in image.info
        if plain and image.format in ("JPEG", "PNG") and image.tobytes() == upright.tobytes():
            return _data_url(Path(path).read_bytes(), image.format)
    return _as_png(upright)


def _frame_url(frame: Frame | Picture) -> str:
    if isinstance(frame, Picture):
        return _as_png(frame.image)
    return _file_url(frame.path, content_digest(frame.path) if os.path.isfile(frame.path) else None)


def _own(scene: Encoded) -> _Opening:
    if not isinstance(scene, _Opening):
        raise DriveLeoError("That scene is not this model's; pass what its own encode() returned.")
    return scene


def _yes_probability(odds: Odds) -> float | None:
    """From the likeliest tokens in one place. A word that is not among them counts as never said."""
    yes, no = (
        sum(math.exp(log_prob) for token, log_prob in odds.top if token.strip().lower() == word)
        for word in ("yes", "no")
    )
    return yes / (yes + no) if yes + no else None


def _first_of_answer(odds: Sequence[Odds]) -> Odds | None:
    """Some servers give the odds of the reasoning's tokens too."""
    whole = "".join(each.text for each in odds)
    left = len(whole.rpartition(CLOSING)[2].lstrip())
    for each in reversed(odds):
        if (left := left - len(each.text)) <= 0:
            return each
    return None


def _answer(reply: Reply, decoding: Decoding | None, *, whole: bool = True) -> Answer:
    parts = split_reasoning(reply.text, whole=whole)
    text, apart = parts.answer.strip(), reply.reasoning.strip()
    verdict = whole and re.match(r"(yes|no)\b", text, re.IGNORECASE)
    first = _first_of_answer(reply.odds) if verdict else None
    closed = f"{CLOSING}\n" if text or (whole and not reply.cut_short) else ""
    top = decoding.logprobs if decoding else None
    return Answer(
        text,
        _yes_probability(first) if first and first.text.strip().lower() in ("yes", "no") else None,
        cut_short=reply.cut_short,
        prompt_tokens=reply.prompt_tokens,
        tokens=reply.tokens,
        confidence=math.exp(statistics.fmean(each.log_prob for each in reply.odds)) if reply.odds else None,
        refused=reply.refused,
        reasoning=apart or parts.reasoning or None,
        written=(f"{OPENING}{apart}{closed}" if apart else "") + reply.text.strip(),
        logprobs=() if top is None else tuple(LogProb(o.text, o.log_prob, o.top[:top]) for o in reply.odds),
    )


def _has_reasoned(reply: Reply) -> bool:
    return bool(reply.reasoning or reply.hidden_tokens or split_reasoning(reply.text, whole=True).reasoning)


def _unless(request: Callable[[], Reply], *gone: threading.Event) -> Reply:
    """Wait for a reply while it is wanted. A request cannot be interrupted, so it is left to its thread."""
    reply: Future[Reply] = Future()

    def run() -> None:
        try:
            reply.set_result(request())
        except Exception as error:
            reply.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([reply], 0.1).done:
        if any(event.is_set() for event in gone):
            raise CancelledError
    return reply.result()


class _EndpointEngine(Engine):
    """Each question is one request, which carries the frames anew."""

    remote = True

    def __init__(self, endpoint: Endpoint, settings: EndpointSettings) -> None:
        self._endpoint, self.settings, self._extra = endpoint, settings, settings.extra_body
        self._name = PREFIX + endpoint.name
        self.concurrency = endpoint.concurrency
        self._reasons: bool | None = None
        """Whether the model reasons unasked, once a reply that was cut short has shown it."""

    def describe(self) -> dict[str, Any]:
        """An endpoint's weights are known only by their name."""
        own = described(self.settings, ("frames", "system_prompt"), reasons=bool(self.settings.think))
        own["decoding"] |= {"extra_body": self._extra} if self._extra else {}
        return {"model": self._name, "weights": self._name, "endpoint": self._endpoint.url, **own}

    def view(self, scene: Shown, *, settings: Mapping[str, Any] | None = None) -> SceneView:
        """Frames are sent whole, and only the endpoint knows their tokens."""
        chosen = choose_frames(frames_in(scene), for_scene(self.settings, settings).frames)
        named = (Frame(frame.path, frame.time, frame.camera) for frame in chosen)
        views = tuple(FrameView(frame, ((0.0, 0.0, 1.0, 1.0),), 1) for frame in named)
        return SceneView(views, 0, _UNKNOWN_CONTEXT)

    def count_tokens(self, query: str | Query) -> int:
        """An estimate, at four characters a token."""
        return math.ceil(sum(len(message["content"]) for message in _Opening().messages(query)) / 4)

    def encode(
        self, scene: Shown, *, last_only: bool = False, settings: Mapping[str, Any] | None = None
    ) -> Encoded:
        own = for_scene(self.settings, settings)
        system, state = (scene.system, scene.state) if isinstance(scene, Scene) else (None, None)
        if system is None or "system_prompt" in (settings or {}):
            system = own.system_prompt
        chosen = choose_frames(frames_in(scene), own.frames)
        shown = moments(chosen)[-1] if last_only and chosen else chosen
        labels = frame_labels(shown, timed=own.frame_times)
        return _Opening(
            system, tuple(zip(labels, map(_frame_url, shown), strict=True)), state_text(state), own.think
        )

    def _body(self, scene: _Opening) -> dict[str, Any]:
        switch = {} if scene.think is None else {"chat_template_kwargs": {"enable_thinking": scene.think}}
        return {"extra_body": switch | self._extra, "logprobs": True, "top_logprobs": MOST_LOGPROBS}

    def _options(
        self, scene: _Opening, query: Query, decoding: Decoding | None
    ) -> tuple[dict[str, Any], int]:
        """A request's fields, and how many tokens more it may have if it turns out to need them to reason."""
        own = self.settings_for(decoding)
        given = own.reasoning_tokens if scene.think or self._reasons else 0
        options = self._body(scene) | {
            "max_tokens": own.max_new_tokens + given,
            "temperature": own.temperature,
        }
        # Only what matters is sent, since some endpoints refuse a parameter that they do not know.
        if own.temperature:
            options["seed"] = (own.seed + query.draw * _DRAWS_APART) % 2**32
            options |= {"top_p": own.top_p} if own.top_p < 1 else {}
        options |= {"stop": list(decoding.stop)} if decoding and decoding.stop else {}
        return options, own.reasoning_tokens - given

    def _needs_room(self, reply: Reply, spare: int) -> bool:
        """Where a template opens the thought, one that is cut short looks like any other text."""
        return bool(spare) and reply.cut_short and (self._reasons is not False or _has_reasoned(reply))

    def _with_room(self, messages: Messages, options: dict[str, Any], spare: int, cut: Reply) -> Reply:
        try:
            longer = self._endpoint.complete(
                messages, **options | {"max_tokens": options["max_tokens"] + spare}
            )
        except DriveLeoError as error:
            if isinstance(error, EndpointError):
                raise
            if _has_reasoned(cut):
                raise DriveLeoError(
                    f"{error} It needs room to reason; give a --max-new-tokens that fits its context."
                ) from None
            longer = cut
        self._reasons = self._reasons or _has_reasoned(longer)
        return longer if _has_reasoned(longer) else cut

    def _each(self, request: Callable[[Query], Reply], queries: Sequence[str | Query]) -> Iterator[Reply]:
        caller_gone = abandoned()

        def ask(query: Query) -> Reply:
            return _unless(partial(request, query), caller_gone, abandoned())

        return overlapped(self, ask, list(map(as_question, queries)))

    def answer(
        self, scene: Encoded, queries: Sequence[str | Query], decoding: Decoding | None = None
    ) -> list[Answer]:
        opening = _own(scene)

        def request(query: Query) -> Reply:
            messages, (options, spare) = opening.messages(query), self._options(opening, query, decoding)
            reply = self._endpoint.complete(messages, **options)
            return (
                self._with_room(messages, options, spare, reply) if self._needs_room(reply, spare) else reply
            )

        return [_answer(reply, decoding) for reply in self._each(request, queries)]

    def generate(
        self, scene: Encoded, query: str | Query, decoding: Decoding | None = None
    ) -> Generator[Answer, None, None]:
        opening, query, reply = _own(scene), as_question(query), Reply()
        messages, (options, spare) = opening.messages(query), self._options(opening, query, decoding)
        with closing(self._endpoint.stream(messages, **options)) as replies:
            for reply in replies:
                yield _answer(replace(reply, cut_short=False), decoding, whole=False)
        if self._needs_room(reply, spare):
            reply = self._with_room(messages, options, spare, reply)
        yield _answer(reply, decoding)

    def yes_probabilities(self, scene: Encoded, queries: Sequence[str | Query]) -> list[float]:
        opening = _own(scene)

        def request(query: Query) -> Reply:
            options = self._body(opening) | {"max_tokens": 1, "temperature": 1}
            return self._endpoint.complete(opening.messages(query), **options)

        chances = []
        for reply in self._each(request, queries):
            if not (reply.odds and reply.odds[0].top):
                raise EndpointError(
                    f"{self._endpoint.host} gives no logprobs, which P(yes) needs; use another model."
                )
            if (chance := _yes_probability(reply.odds[0])) is None:
                raise DriveLeoError(
                    f'{self._name} opens with neither yes nor no; add "Answer yes or no.", or --no-think.'
                )
            chances.append(chance)
        return chances

    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        raise EndpointError("An endpoint gives no odds of a set answer; use a model that runs here.")


def load_openai_engine(name: str, given: Mapping[str, Any]) -> Engine:
    """The model `name` at OPENAI_BASE_URL. Nothing is sent until a question is asked."""
    settings = validated(EndpointSettings, capped(given), PREFIX + name)
    for key in _ENDPOINTS_AFFAIR:
        if key in settings.model_fields_set:
            raise DriveLeoError(f"An endpoint tiles and encodes frames itself; leave out {key}.")
    if taken := _OWN_FIELDS & settings.extra_body.keys():
        raise DriveLeoError(f"Each request sets its own {min(taken)!r}; leave that out of --extra-body.")
    return _EndpointEngine(Endpoint(name, "frames and questions"), settings)
