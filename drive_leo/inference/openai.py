"""The Engine for `openai:` models: any OpenAI-compatible endpoint, on the frames that ours would get."""

import base64
import io
import math
import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from drive_leo.endpoint import PREFIX, Endpoint, EndpointError, Reply
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import (
    Answer,
    Decoding,
    Encoded,
    Engine,
    Query,
    abandoned,
    as_question,
    overlapped,
)
from drive_leo.inference.writing import DECODING_SETTINGS, for_call, for_scene
from drive_leo.media.images import Picture, read_image
from drive_leo.prompts.frames import choose_frames, frame_labels, moments
from drive_leo.scenes import Frame
from drive_leo.spec import Settings
from drive_leo.views import FrameView, SceneView

_ENDPOINTS_AFFAIR = ("max_tiles", "feature_cache")
_UNKNOWN_CONTEXT = 1_000_000
"""An endpoint does not state its context, and refuses what overruns it."""


@dataclass(frozen=True)
class _Opening:
    """What precedes every question: the system prompt, and each frame's label and data URL."""

    system_prompt: str
    frames: tuple[tuple[str, str], ...]

    @property
    def nbytes(self) -> int:
        return sum(len(url) for _, url in self.frames)

    def messages(self, query: str | Query) -> list[dict[str, Any]]:
        query = as_question(query)
        said = [*(text for exchange in query.history for text in exchange), query.question]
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
def _file_url(path: str, _version: tuple[int, int] | None) -> str:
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
    status = os.stat(frame.path) if os.path.isfile(frame.path) else None
    return _file_url(frame.path, status and (status.st_mtime_ns, status.st_size))


def _own(scene: Encoded) -> _Opening:
    if not isinstance(scene, _Opening):
        raise TypeError("Pass what this engine's encode() returned.")
    return scene


def _answer(reply: Reply) -> Answer:
    return Answer(
        reply.text.strip(),
        cut_short=reply.cut_short,
        prompt_tokens=reply.prompt_tokens,
        tokens=reply.tokens,
        refused=reply.refused,
    )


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

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self._endpoint, self._settings = endpoint, settings
        self._name = PREFIX + endpoint.name
        self.concurrency = endpoint.concurrency

    def describe(self) -> dict[str, Any]:
        """An endpoint's weights are known only by their name."""
        return {
            "model": self._name,
            "weights": self._name,
            "endpoint": self._endpoint.url,
            "prompt": self._settings.model_dump(mode="json", include={"frames", "system_prompt"}),
            "decoding": self._settings.model_dump(mode="json", include=DECODING_SETTINGS),
        }

    def view(
        self, frames: Sequence[Frame | Picture], *, settings: Mapping[str, Any] | None = None
    ) -> SceneView:
        """Frames are sent whole, and only the endpoint knows their tokens."""
        chosen = choose_frames(frames, for_scene(self._settings, settings).frames)
        named = (Frame(frame.path, frame.time, frame.camera) for frame in chosen)
        views = tuple(FrameView(frame, ((0.0, 0.0, 1.0, 1.0),), 1) for frame in named)
        return SceneView(views, 0, _UNKNOWN_CONTEXT)

    def count_tokens(self, query: str | Query) -> int:
        """An estimate, at four characters a token."""
        return math.ceil(sum(len(message["content"]) for message in _Opening("", ()).messages(query)) / 4)

    def encode(
        self,
        frames: Sequence[Frame | Picture],
        *,
        last_only: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> Encoded:
        own = for_scene(self._settings, settings)
        chosen = choose_frames(frames, own.frames)
        shown = moments(chosen)[-1] if last_only and chosen else chosen
        return _Opening(
            own.system_prompt, tuple(zip(frame_labels(shown), map(_frame_url, shown), strict=True))
        )

    def _options(self, decoding: Decoding | None) -> dict[str, Any]:
        own = for_call(self._settings, decoding)
        options: dict[str, Any] = {"max_tokens": own.max_new_tokens, "temperature": own.temperature}
        # Only what matters is sent, since some endpoints refuse a parameter that they do not know.
        if own.temperature:
            options |= {"seed": own.seed} | ({"top_p": own.top_p} if own.top_p < 1 else {})
        return options | ({"stop": list(decoding.stop)} if decoding and decoding.stop else {})

    def _replies(self, scene: Encoded, queries: Sequence[str | Query], **options: Any) -> Iterator[Reply]:
        caller_gone = abandoned()

        def ask(messages: list[dict[str, Any]]) -> Reply:
            return _unless(partial(self._endpoint.complete, messages, **options), caller_gone, abandoned())

        return overlapped(self, ask, [_own(scene).messages(query) for query in queries])

    def answer(
        self, scene: Encoded, queries: Sequence[str | Query], decoding: Decoding | None = None
    ) -> list[Answer]:
        return list(map(_answer, self._replies(scene, queries, **self._options(decoding))))

    def generate(
        self, scene: Encoded, query: str | Query, decoding: Decoding | None = None
    ) -> Generator[Answer, None, None]:
        with closing(
            self._endpoint.stream(_own(scene).messages(query), **self._options(decoding))
        ) as replies:
            yield from map(_answer, replies)

    def yes_probabilities(self, scene: Encoded, queries: Sequence[str | Query]) -> list[float]:
        """From the 20 likeliest first tokens. A word that is not among them counts as never said."""
        chances = []
        for reply in self._replies(
            scene, queries, max_tokens=1, temperature=1, logprobs=True, top_logprobs=20
        ):
            if not reply.first_tokens:
                raise EndpointError(
                    f"{self._endpoint.host} gives no logprobs, which P(yes) needs; use another model."
                )
            yes, no = (
                sum(math.exp(odds) for token, odds in reply.first_tokens if token.strip().lower() == word)
                for word in ("yes", "no")
            )
            if not yes + no:
                raise DriveLeoError(f'{self._name} opens with neither yes nor no; add "Answer yes or no."')
            chances.append(yes / (yes + no))
        return chances

    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        raise EndpointError("An endpoint gives no odds of a set answer; use a model that runs here.")


def load_openai_engine(name: str, settings: Settings) -> Engine:
    """The model `name` at OPENAI_BASE_URL. Nothing is sent until a question is asked."""
    for key in _ENDPOINTS_AFFAIR:
        if key in settings.model_fields_set:
            raise DriveLeoError(f"An endpoint tiles and encodes frames itself; leave out {key}.")
    return _EndpointEngine(Endpoint(name, "frames and questions"), settings)
