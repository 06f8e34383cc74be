"""From a model's tokens to the answer so far."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, TypeVar

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Answer, Decoding
from drive_leo.spec import Settings, validated

Chosen = TypeVar("Chosen", bound=Settings)
SCENE_SETTINGS = ("frames", "max_tiles", "system_prompt")
DECODING_SETTINGS = {"max_new_tokens", "temperature", "top_p", "seed"}


class Token(NamedTuple):
    """`yes` is P(yes) / (P(yes) + P(no)), at an answer's first token alone."""

    id: int
    log_prob: float
    ends: bool
    yes: float | None = None


def for_call(settings: Chosen, decoding: Decoding | None) -> Chosen:
    """The model's settings, with a call's own decoding laid over them."""
    if decoding is None:
        return settings
    given = {key: value for key, value in asdict(decoding).items() if value is not None and key != "stop"}
    return _with(settings, given)


def for_scene(settings: Chosen, given: Mapping[str, Any] | None) -> Chosen:
    if unknown := [key for key in given or () if key not in SCENE_SETTINGS]:
        raise DriveLeoError(
            f"{unknown[0]} cannot be set for one scene; choose from {', '.join(SCENE_SETTINGS)}."
        )
    return _with(settings, given) if given else settings


def _with(settings: Chosen, given: Mapping[str, Any]) -> Chosen:
    checked = validated(Settings, given, "This call")
    return settings.model_copy(update={key: getattr(checked, key) for key in given})


def _settled(text: str, stop: Sequence[str]) -> str:
    """Without the half of a character, or the start of a stop, that the next token may complete."""
    text = text.rstrip("\ufffd")
    begun = (n for each in stop for n in range(1, min(len(each), len(text) + 1)) if text.endswith(each[:n]))
    return text[: len(text) - max(begun, default=0)].rstrip()


def answers_so_far(
    tokens: Iterable[Token],
    text_of: Callable[[list[int]], str],
    prompt_tokens: int,
    limit: int,
    decoding: Decoding | None,
    *,
    only_last: bool = False,
) -> Iterator[Answer]:
    """An answer for each token, up to the end token, a stop or the limit. `text_of` leaves white space in."""
    stop = [each for each in (decoding.stop if decoding else ()) if each]
    ids: list[int] = []
    log_prob, yes, shown = 0.0, None, ""
    for token in tokens:
        ids.append(token.id)
        log_prob, yes = log_prob + token.log_prob, token.yes if yes is None else yes
        last = token.ends or len(ids) == limit
        if only_last and not (last or stop):
            continue
        text = text_of(ids).lstrip()
        stopped = [text.index(each) for each in stop if each in text]
        counts = prompt_tokens, len(ids), math.exp(log_prob / len(ids))
        if last or stopped:
            text = text[: min(stopped, default=None)].strip()
            chance = yes if re.match(r"(yes|no)\b", text, re.IGNORECASE) else None
            yield Answer(text, chance, not (token.ends or stopped), *counts, ids=tuple(ids))
            return
        if (settled := _settled(text, stop)).startswith(shown):
            shown = settled
        if not only_last:
            yield Answer(shown, None, False, *counts)
