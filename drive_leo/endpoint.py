"""An OpenAI-compatible endpoint, through the official client."""

import os
import threading
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from drive_leo.errors import DriveLeoError, one_line
from drive_leo.progress import notify

PREFIX = "openai:"
RETRIES = 8
"""The client waits as the server asks, or else from half a second up to eight: about 40 s in all."""

_OPENAI_URL = "https://api.openai.com/v1"
_CONCURRENCY = "DRIVE_LEO_OPENAI_CONCURRENCY"
_ABOUT_ONE_REQUEST = (400, 413, 422)
_DISPENSABLE = {
    "logprobs": "so answers have no confidence or P(yes)",
    "seed": "so sampled answers cannot be repeated",
}
_SPOT_CHECKS = 6
_ODDS_NOISE = 0.02
"""How far a server's probabilities move with the batch that a request falls in."""

Messages = Sequence[Mapping[str, Any]]
Asked = TypeVar("Asked", bound=Hashable)
Result = TypeVar("Result", bound=Hashable)


class EndpointError(DriveLeoError):
    """The endpoint as a whole fails, so the next request would too. One refused request is not this."""


class Odds(NamedTuple):
    """A written token's log probability, and those of the likeliest tokens in its place."""

    text: str
    log_prob: float
    top: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Reply:
    """`refused` means that the model declined, or that a filter withheld its text.

    `reasoning` is what came apart from `text`, which may hold reasoning too. `hidden_tokens` counts
    reasoning that is billed and never shown.
    """

    text: str = ""
    cut_short: bool = False
    refused: bool = False
    prompt_tokens: int = 0
    tokens: int = 0
    reasoning: str = ""
    hidden_tokens: int = 0
    odds: tuple[Odds, ...] = ()


def _extended(reply: Reply, response: Any, part: str) -> Reply:
    """Add a completion's `message`, or a chunk's `delta`, to the reply so far."""
    if usage := response.usage:
        reply = replace(
            reply,
            prompt_tokens=usage.prompt_tokens or 0,
            tokens=usage.completion_tokens or 0,
            hidden_tokens=getattr(usage.completion_tokens_details, "reasoning_tokens", 0) or 0,
        )
    if part == "delta" and not response.choices:
        return reply
    choice = response.choices[0]
    said = getattr(choice, part)
    reasoning = getattr(said, "reasoning_content", None) or getattr(said, "reasoning", None)
    odds = (
        Odds(each.token, each.logprob, tuple((top.token, top.logprob) for top in each.top_logprobs or ()))
        for each in (choice.logprobs and choice.logprobs.content) or ()
    )
    return replace(
        reply,
        text=reply.text + (said.content or ""),
        reasoning=reply.reasoning + (reasoning or ""),
        odds=(*reply.odds, *odds),
        cut_short=reply.cut_short or choice.finish_reason == "length",
        refused=reply.refused or bool(said.refusal) or choice.finish_reason == "content_filter",
    )


class Endpoint:
    """The model `name` at OPENAI_BASE_URL. `sends` is what will go there, as in "frames and questions".

    Threads may share it, and at most `concurrency` requests run at once. Nothing is sent until the first.
    `url` and `host` hold no credentials, so records and messages may have them.
    """

    def __init__(self, name: str, sends: str) -> None:
        import openai

        self.name, self._sends = name.removeprefix(PREFIX).strip(), sends
        if not self.name:
            raise DriveLeoError(f"{PREFIX} names no model; write the endpoint's name for it after the colon.")
        base, self._key = (os.environ.get(f"OPENAI_{part}", "").strip() for part in ("BASE_URL", "API_KEY"))
        if not (base or self._key):
            raise DriveLeoError(
                f"{PREFIX}{self.name} needs an endpoint; set OPENAI_BASE_URL, as in "
                "http://127.0.0.1:8000/v1, or OPENAI_API_KEY alone for OpenAI's own."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise DriveLeoError("OPENAI_API_KEY holds a character that no key has; set it again.")
        base = base or _OPENAI_URL
        try:
            parts = urlsplit(base)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise DriveLeoError("OPENAI_BASE_URL is not a URL; write it as http://HOST:PORT/v1.") from None
        self.host = parts.netloc.rpartition("@")[2]
        self.url = self._hidden(f"{parts.scheme}://{self.host}{parts.path.rstrip('/')}")
        # OpenAI's newer models refuse the old name, and some other servers ignore the new one.
        hosted = parts.hostname.endswith((".openai.com", ".azure.com"))
        self._limit = "max_completion_tokens" if hosted else "max_tokens"

        at_once = os.environ.get(_CONCURRENCY, "8").strip()
        if not at_once.isdecimal() or not 1 <= int(at_once) <= 256:
            raise DriveLeoError(f"{_CONCURRENCY} is {at_once!r}; give a whole number from 1 to 256.")
        self.concurrency = int(at_once)
        self._places = threading.Semaphore(self.concurrency)
        self._lock = threading.Lock()
        self._greeted = False
        self._last = threading.local()
        self._troubles: set[str] = set()
        self._takes: dict[str, bool] = {}
        hooks: dict[str, list[Any]] = {"request": [self._note_retry], "response": [self._note_busy]}
        # A redirect would take the data to a host that the user was not told of.
        http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks)
        self._client = openai.OpenAI(
            base_url=base, api_key=self._key or "none", max_retries=RETRIES, http_client=http
        )

    def complete(self, messages: Messages, **options: Any) -> Reply:
        """`options` are those of the API, such as `max_tokens`, `temperature` and `seed`."""
        with self._request():
            return _extended(Reply(), self._create(messages, options), "message")

    def stream(self, messages: Messages, **options: Any) -> Generator[Reply, None, None]:
        """Yield the reply so far. Closing the generator closes the connection."""
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        reply, finished = Reply(), False
        with self._request(), self._create(messages, options) as chunks:
            for chunk in chunks:
                finished = finished or any(choice.finish_reason for choice in chunk.choices or ())
                yield (reply := _extended(reply, chunk, "delta"))
        if not finished:
            raise EndpointError(f"{self.host} broke off its reply; ask again.")

    def _create(self, messages: Messages, options: dict[str, Any]) -> Any:
        """Without each dispensable field that the endpoint refuses, which only leaving it out can show."""
        import openai

        request: dict[str, Any] = {"model": self.name, "messages": messages}
        request |= {self._limit if name == "max_tokens" else name: value for name, value in options.items()}
        untried = [name for name in _DISPENSABLE if name in request and name not in self._takes]
        without, refused = {name for name, taken in self._takes.items() if not taken}, None
        while True:
            sent = {
                name: value for name, value in request.items() if name.removeprefix("top_") not in without
            }
            try:
                response = self._client.chat.completions.create(**sent)
                break
            except openai.APIStatusError as error:
                left = [name for name in untried if name not in without]
                named = [name for name in left if name in str(error.body).lower()]
                if not (named or (left and error.status_code in (400, 422))):
                    raise
                without.add(refused := (named or left)[0])
        with self._lock:
            self._takes |= {name: True for name in untried if name not in without}
            # Only the last to go is known to have been in the way. The next request tries the others again.
            if refused and refused not in self._takes:
                self._takes[refused] = False
                notify(f"note: {self.host} refuses `{refused}`, {_DISPENSABLE[refused]}.")
        return response

    def _greet(self) -> None:
        """Name the host, and find a wrong address at once rather than after every retry."""
        import openai

        with self._lock:
            if not self._greeted:
                with suppress(openai.APIStatusError):
                    self._client.with_options(max_retries=0, timeout=30).models.with_raw_response.list()
                notify(f"Sending {self._sends} to {self.host}, for {PREFIX}{self.name}.")
                self._greeted = True

    def _note_busy(self, response: Any) -> None:
        status = response.status_code
        self._last.answered = True
        if self._greeted and (status in (408, 409, 429) or status >= 500):
            self._note(f"answered {status}")

    def _note_retry(self, request: Any) -> None:
        if request.headers.get("x-stainless-retry-count", "0") != "0" and not self._last.answered:
            self._note("gave no reply")
        self._last.answered = False

    def _note(self, trouble: str) -> None:
        if trouble not in self._troubles:
            self._troubles.add(trouble)
            notify(f"note: {self.host} {trouble}; such requests are tried again, more slowly.")

    @contextmanager
    def _request(self) -> Iterator[None]:
        import openai

        try:
            self._greet()
            with self._places:
                yield
        except openai.APIStatusError as error:
            raise self._refusal(error.status_code, self.quoted(error.body or error.message)) from None
        except openai.APIConnectionError as error:
            raise EndpointError(
                f"{self.url} cannot be reached ({self.quoted(error.__cause__ or error)}); "
                "check that it runs, and OPENAI_BASE_URL."
            ) from None
        except openai.OpenAIError as error:
            raise EndpointError(f"{self.host} failed ({self.quoted(error)}); try again.") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            # The client passes on whatever came back, unchecked.
            raise EndpointError(
                f"{self.url} did not reply with a chat completion; check OPENAI_BASE_URL."
            ) from None

    def _refusal(self, status: int, reason: str) -> DriveLeoError:
        if status in _ABOUT_ONE_REQUEST:
            return DriveLeoError(f"{self.host} refused the request ({status}: {reason}).")
        if status == 401:
            # Its own words are left out, since they often quote part of the key.
            return EndpointError(f"{self.host} wants another key (401); set OPENAI_API_KEY to it.")
        if status == 429:
            remedy = f"check your quota, or lower {_CONCURRENCY}, and run the same command again"
        elif status >= 500:
            remedy = "run the same command again once it works"
        else:
            remedy = f"check the name {self.name!r}, and OPENAI_BASE_URL, which most often ends in /v1"
        return EndpointError(f"{self.url} answered {status} ({reason}); {remedy}.")

    def quoted(self, said: object) -> str:
        """The endpoint's own words, on one short line and without the key."""
        if isinstance(said, Mapping):
            said = said.get("message") or said.get("detail") or said
        return one_line(self._hidden(str(said)), 300).rstrip(".")

    def _hidden(self, text: str) -> str:
        # A stand-in such as "x" is no secret, and is part of many words.
        return text.replace(self._key, "[key]") if len(self._key) > 3 else text


def spot_check(stored: Mapping[Asked, Result], ask_again: Callable[[list[Asked]], Sequence[Result]]) -> bool:
    """Whether an endpoint still gives a few of the texts, verdicts or probabilities that it gave before.

    The weights behind its name cannot be seen. A result counts as changed once the endpoint has twice given
    the same other one, since some servers do not repeat themselves.
    """
    few = _varied(stored)
    now = dict(zip(few, ask_again(few), strict=True)) if few else {}
    other = [each for each in few if not _agree(stored[each], now[each])]
    if not other:
        return True
    again = dict(zip(other, ask_again(other), strict=True))
    if any(_agree(now[each], again[each]) for each in other):
        return False
    if len(other) == len(few):
        notify("note: the endpoint never repeats a result, so its stored ones are taken on its name alone.")
    return True


def _varied(stored: Mapping[Asked, Result]) -> list[Asked]:
    """Rare results are among them, since any model would repeat a run of noes."""
    alike: dict[object, list[Asked]] = {}
    for asked, result in stored.items():
        alike.setdefault(round(result, 1) if isinstance(result, float) else result, []).append(asked)
    kinds = list(alike.values())
    kinds = kinds[:: max(1, len(kinds) // _SPOT_CHECKS)]
    spread = (kind[:: max(1, len(kind) // _SPOT_CHECKS)] for kind in kinds)
    return [each for turn in zip_longest(*spread) for each in turn if each is not None][:_SPOT_CHECKS]


def _agree(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other) <= _ODDS_NOISE
    return one == other
