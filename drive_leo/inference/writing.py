"""From a model's tokens to the answer so far."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Answer, Chosen, Decoding, LogProb, overridden
from drive_leo.reasoning import OPENING, Split, split_reasoning
from drive_leo.spec import Settings

SCENE_SETTINGS = ("frames", "max_tiles", "system_prompt", "think", "frame_times")
DECODING_SETTINGS = {"max_new_tokens", "temperature", "top_p", "seed"}
_OFF_UNLESS_SET = {"think": None, "frame_times": False, "video": False}


class Token(NamedTuple):
    """`verdicts` has the log-probabilities of the tokens for yes and no, and `top` of the likeliest ones."""

    id: int
    log_prob: float
    ends: bool
    verdicts: Mapping[int, float] = {}
    top: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Verdicts:
    """The tokens that spell yes and no: at the start of an answer, and after a thought."""

    plain: tuple[list[int], list[int]] = ([], [])
    reasoned: tuple[list[int], list[int]] = ([], [])

    @property
    def ids(self) -> list[int]:
        return sorted({each for word in (*self.plain, *self.reasoned) for each in word})

    def chance(self, token: Token, reasoned: bool) -> float | None:
        """P(yes) / (P(yes) + P(no)) where this token stands."""
        words = [[token.verdicts[each] for each in word] for word in (self.plain, self.reasoned)[reasoned]]
        if not all(words):
            return None
        most = max(map(max, words))
        yes, no = (sum(math.exp(each - most) for each in word) for word in words)
        return yes / (yes + no)


def for_scene(settings: Chosen, given: Mapping[str, Any] | None) -> Chosen:
    if unknown := [key for key in given or () if key not in SCENE_SETTINGS]:
        raise DriveLeoError(
            f"{unknown[0]} cannot be set for one scene; choose from {', '.join(SCENE_SETTINGS)}."
        )
    return overridden(settings, given) if given else settings


def described(settings: Settings, prompt_keys: Iterable[str], reasons: bool) -> dict[str, Any]:
    """An engine's `prompt` and `decoding`. What has no effect is left out, so stored work still matches."""
    values = settings.model_dump(mode="json")
    prompt = {key: value for key, value in values.items() if key in {*prompt_keys} - {*_OFF_UNLESS_SET}}
    prompt |= {key: values[key] for key, off in _OFF_UNLESS_SET.items() if values.get(key, off) != off}
    keys = DECODING_SETTINGS | ({"reasoning_tokens"} if reasons else set())
    return {"prompt": prompt, "decoding": {key: value for key, value in values.items() if key in keys}}


def spelling(tokenizer: Any, token: int) -> str:
    """After another token, since some tokenizers drop the space that opens a text."""
    before = tokenizer.encode("a", add_special_tokens=False)
    return str(tokenizer.decode([*before, token])[len(tokenizer.decode(before)) :])


def _settled(text: str, stop: Sequence[str]) -> str:
    """Without the half of a character, or the start of a stop, that the next token may complete."""
    text = text.rstrip("\ufffd")
    begun = (n for each in stop for n in range(1, min(len(each), len(text) + 1)) if text.endswith(each[:n]))
    return text[: len(text) - max(begun, default=0)].rstrip()


@dataclass(frozen=True)
class Writer:
    """One question's. `text_of` leaves white space and a thought's tags in; `opened`: the prompt has one.

    An answer may take `limit` tokens, and `spare` more if it turns out to open with a thought.
    """

    text_of: Callable[[Sequence[int]], str]
    spell: Callable[[int], str]
    prompt_tokens: int
    limit: int
    spare: int = 0
    decoding: Decoding = field(default_factory=Decoding)
    verdicts: Verdicts = Verdicts()
    opened: bool = False
    in_pixels: Callable[..., str] | None = None

    def is_full(self, ids: Sequence[int]) -> bool:
        if len(ids) != self.limit or not self.spare:
            return len(ids) >= self.limit + self.spare
        text = self.text_of(ids).lstrip()
        return not (text.startswith("<") and split_reasoning(text).reasoning)

    def _split(self, written: str, whole: bool) -> Split:
        text = self.in_pixels(written, partial=not whole) if self.in_pixels else written
        return split_reasoning(text, self.opened, whole=whole)

    def _chance(self, tokens: Sequence[Token], ids: Sequence[int]) -> float | None:
        def said(count: int) -> Split:
            return split_reasoning(self.text_of(ids[: count + 1]), self.opened)

        first = min(
            len(ids) - 1, bisect_left(range(len(ids)), True, key=lambda n: bool(said(n).answer.strip()))
        )
        return self.verdicts.chance(tokens[first], said(first).answer != self.text_of(ids[: first + 1]))

    def answers(self, source: Iterable[Token], *, only_last: bool = False) -> Iterator[Answer]:
        """An answer for each token, up to the end token, a stop or the limit. No stop ends a thought."""
        stop = [each for each in self.decoding.stop if each]
        tokens, ids, log_probs = list[Token](), list[int](), list[LogProb]()
        total, text, reasoning = 0.0, "", ""
        for token in source:
            tokens.append(token)
            ids.append(token.id)
            total += token.log_prob
            if self.decoding.logprobs is not None:
                top = tuple((self.spell(each), odds) for each, odds in token.top)
                log_probs.append(LogProb(self.spell(token.id), token.log_prob, top))
            last = token.ends or self.is_full(ids)
            if only_last and not (last or stop):
                continue
            written = self.text_of(ids)
            parts = self._split(written, last)
            said = parts.answer.lstrip()
            if written[-1:].isspace() and said and not said[-1].isspace():
                said += written[len(written.rstrip()) :]  # A stop may end in white space.
            stopped = [said.index(each) for each in stop if each in said]
            if last := last or bool(stopped):
                text, reasoning = said[: min(stopped, default=None)].strip(), parts.reasoning
            else:
                # What has been shown is never taken back.
                text = new if (new := _settled(said, stop)).startswith(text) else text
                reasoning = new if (new := _settled(parts.reasoning, ())).startswith(reasoning) else reasoning
            if last or not only_last:
                verdict = last and re.match(r"(yes|no)\b", text, re.IGNORECASE)
                yield Answer(
                    text,
                    self._chance(tokens, ids) if verdict else None,
                    cut_short=last and not (token.ends or stopped),
                    prompt_tokens=self.prompt_tokens,
                    tokens=len(ids),
                    confidence=math.exp(total / len(ids)),
                    reasoning=reasoning or None,
                    written=(f"{OPENING}\n" * self.opened + written).strip(),
                    ids=tuple(ids),
                    logprobs=tuple(log_probs),
                )
            if last:
                return
