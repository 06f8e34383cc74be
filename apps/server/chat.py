"""From a chat request to the engine's terms: a clip of pictures, and a question with its history."""

import base64
import binascii
import io
import re
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from PIL import Image, PngImagePlugin, UnidentifiedImageError

from drive_leo.errors import first_line
from drive_leo.inference.interface import Answer, Decoding, Encoded, Engine, Query
from drive_leo.media.images import Picture, check_shape, read_image
from drive_leo.prompts.frames import frame_labels
from drive_leo.scenes import FRONT_CAMERA, Frame

from .limits import MAX_CHARACTERS, MAX_LOGPROBS, Limits, Refusal
from .schema import ChatRequest, Content, Message

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_LABEL = re.compile(r"(?:Frame(\d{1,4}) ?)?([^\n:]{0,60}?) ?(?:\((\d{1,6}\.\d{1,2}) s\))?: ")

# By default, each PNG's compressed comments may swell from 64 kB to 64 MB.
PngImagePlugin.MAX_TEXT_MEMORY = PngImagePlugin.MAX_TEXT_CHUNK


class _Header(Image.Image):
    """A picture's size alone. An opened file would keep its decoder and metadata while the request waits."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self._size = size


@dataclass(frozen=True)
class Chat:
    """`headers` are the pictures with their sizes alone read, and `contents` their files' bytes."""

    headers: tuple[Picture, ...]
    contents: tuple[bytes, ...]
    settings: dict[str, Any]
    query: Query
    decoding: Decoding
    choices: int

    @property
    def pixels(self) -> int:
        return sum(header.image.width * header.image.height for header in self.headers)

    def check_fit(self, engine: Engine) -> None:
        view, text = engine.view(self.headers, settings=self.settings), engine.count_tokens(self.query)
        answer = engine.settings_for(self.decoding).max_new_tokens
        if view.tokens + text + answer > view.context:
            raise _about_messages(
                f"{view.tokens:,} tokens of pictures and system message + {text:,} of conversation + "
                f"{answer:,} of answer overrun the context of {view.context:,}; "
                "send less, or lower max_tokens.",
                "context_length_exceeded",
            )
        if self.decoding.logprobs and self.choices * answer * self.decoding.logprobs > MAX_LOGPROBS:
            problem = (
                f"The reply could hold over {MAX_LOGPROBS:,} logprobs; lower n, max_tokens or top_logprobs."
            )
            raise Refusal(400, problem, param="top_logprobs")

    def encode(self, engine: Engine) -> Encoded:
        pictures = [
            replace(header, image=read_image(header.path, content))
            for header, content in zip(self.headers, self.contents, strict=True)
        ]
        return engine.encode(pictures, settings=self.settings)

    def answers(self, engine: Engine, scene: Encoded) -> Generator[tuple[int, Answer], None, None]:
        """Each choice's number and its answer so far. They take turns, so that they are decoded together."""
        queries = (replace(self.query, draw=draw) for draw in range(self.choices))
        with ExitStack() as stack:
            streams = (closing(engine.generate(scene, query, self.decoding)) for query in queries)
            waiting = deque(enumerate(map(stack.enter_context, streams)))
            while waiting:
                draw, answers = waiting[0]
                if (answer := next(answers, None)) is None:
                    waiting.popleft()
                    continue
                yield draw, answer
                waiting.rotate(-(engine.concurrency > 1))


def _about_messages(problem: str, code: str | None = None) -> Refusal:
    return Refusal(400, problem, param="messages", code=code)


def _decoding(request: ChatRequest) -> Decoding:
    lengths = {request.max_tokens, request.max_completion_tokens} - {None}
    if len(lengths) > 1:
        raise Refusal(400, "max_tokens and max_completion_tokens differ; give one.", param="max_tokens")
    if request.top_logprobs and not request.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs; set that to true.", param="top_logprobs")
    return Decoding(
        max_new_tokens=next(iter(lengths), None),
        temperature=request.temperature,
        top_p=request.top_p,
        seed=None if request.seed is None else request.seed % 2**32,
        stop=tuple(request.stop),
        logprobs=request.top_logprobs if request.logprobs else None,
    )


def _pictures(
    frames: Sequence[Frame], urls: Sequence[str], limits: Limits
) -> tuple[tuple[Picture, ...], tuple[bytes, ...]]:
    """Each picture's header, which is all that is checked, and its bytes."""
    if len(urls) > limits.images:
        raise _about_messages(
            f"{len(urls):,} pictures were sent, and the limit is {limits.images:,}; send fewer."
        )
    too_large = f"The pictures have over {limits.megapixels:g} megapixels in all; scale them down."
    headers, contents, pixels = [], [], 0
    for number, (frame, url) in enumerate(zip(frames, urls, strict=True), 1):
        if not (start := _DATA_URL.match(url)):
            raise _about_messages(
                f"Picture {number} is not a data URL, and this server fetches nothing; "
                "send it as data:image/jpeg;base64,..."
            )
        try:
            contents.append(base64.b64decode(url[start.end() :]))
            with Image.open(io.BytesIO(contents[-1]), formats=_FORMATS) as image:
                pixels += image.width * image.height
                if pixels > limits.megapixels * 1e6:
                    raise _about_messages(too_large)
                check_shape(image.size, frame.path)
                # Cameras keep a preview as a JPEG's second picture, which Pillow calls MPO.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    raise _about_messages(f"Picture {number} is animated; send its frames as pictures.")
            headers.append(Picture(_Header(image.size), frame.time, frame.camera, frame.path))
        except Image.DecompressionBombError:
            raise _about_messages(too_large) from None
        except (UnidentifiedImageError, binascii.Error):
            raise _about_messages(f"Picture {number} is not a JPEG, PNG, WebP or GIF in base64.") from None
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise _about_messages(f"Picture {number} is not readable ({first_line(error)}).") from None
    return tuple(headers), tuple(contents)


def _clip(parts: Sequence[Content]) -> tuple[tuple[Frame, ...], set[int], bool]:
    """A message's frames, the places of the parts that are only their labels, and whether those are timed.

    Pictures are a second apart, unless each follows a label that the model would write for it itself.
    """
    places = [place for place, part in enumerate(parts) if part.image_url]
    labels = [_LABEL.fullmatch(parts[place - 1].text) if place else None for place in places]
    named = tuple(
        Frame(f"Picture {number}", float(label[3] or label[1] or 0), label[2] or FRONT_CAMERA)
        for number, label in enumerate(labels, 1)
        if label
    )
    in_order = all(earlier.time <= later.time for earlier, later in pairwise(named))
    timed = any(label and label[3] for label in labels)
    own = [f"{label}: " for label in frame_labels(named, timed=timed)]
    if in_order and own == [label and label[0] for label in labels]:
        return named, {place - 1 for place in places}, timed
    return tuple(Frame(f"Picture {second + 1}", float(second)) for second in range(len(places))), set(), False


def _joined(texts: Sequence[str]) -> str:
    """Each on a line of its own."""
    return "".join(text.removesuffix("\n") + "\n" for text in texts[:-1]) + "".join(texts[-1:])


def _turns(messages: Sequence[Message]) -> list[tuple[str, list[Content]]]:
    """Neighbouring messages of one role are one turn."""
    turns = groupby(messages, lambda message: message.role.replace("developer", "system"))
    return [(role, [part for message in run for part in message.content]) for role, run in turns]


def read_chat(request: ChatRequest, limits: Limits) -> Chat:
    """Refuses, at little cost, all that can be refused without the model."""
    if sum(len(part.text) for message in request.messages for part in message.content) > MAX_CHARACTERS:
        problem = f"The messages have over {MAX_CHARACTERS:,} characters; shorten them."
        raise _about_messages(problem, "context_length_exceeded")
    frames: tuple[Frame, ...] = ()
    roles, texts, urls, settings = [], [], [], dict[str, Any]()
    for role, parts in _turns(request.messages):
        shown, labels, timed = _clip(parts)
        settings |= {"frame_times": True} if timed else {}
        if shown and (frames or role != "user"):
            raise _about_messages(
                "A conversation is about one clip; send all its pictures in one user message."
            )
        frames += shown
        urls += [part.image_url.url for part in parts if part.image_url]
        roles.append(role)
        texts.append(_joined([part.text for at, part in enumerate(parts) if part.text and at not in labels]))
    settings["frames"] = max(1, len(frames))
    if (think := request.chat_template_kwargs.enable_thinking) is not None:
        settings["think"] = think
    if roles[0] == "system":
        del roles[0]
        settings["system_prompt"] = texts.pop(0)
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        raise _about_messages(
            "After any system message, the user speaks first and last; reorder the messages."
        )
    if not texts[-1].strip():
        raise _about_messages("The last message has no text; add a question to it.")
    query = Query(texts[-1], tuple(zip(texts[:-1:2], texts[1::2], strict=True)))
    return Chat(*_pictures(frames, urls, limits), settings, query, _decoding(request), request.n)
