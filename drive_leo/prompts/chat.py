"""A model's chat template, taken apart so that prompts are joined from segments and never searched."""

import re
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from drive_leo.errors import DriveLeoError

Piece = str | int
"""Text, which can only ever become ordinary tokens, or a token's id."""

_SYSTEM, _FIRST, _ANSWER, _SECOND = "SYSTEMTEXT", "FIRSTQUESTION", "FIRSTANSWER", "SECONDQUESTION"
_EMPTY_THOUGHT = re.compile(r"(<think>\s*</think>\s*)?")


class _MidText(str):
    """Text that follows other text, and not a mark."""


def is_control(token: AddedToken) -> bool:
    """Tokenizers leave marks such as `<think>` unflagged, and also add plain words and punctuation."""
    return bool(token.special or token.content[0] in "<[")


def opens_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


class ChatFormat:
    """The template's markup around a system prompt, a question and an answer.

    With `start_token`, a prompt opens with what the tokenizer puts before any text, as a processor's does.
    `pieces_apart` tokenises each run of text as if it began the prompt, for models that were trained so.
    """

    def __init__(self, tokenizer: Any, *, start_token: bool = True, pieces_apart: bool = False) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._marks = {
            token.content: id_ for id_, token in added.items() if is_control(token) or pieces_apart
        }
        self._mark_pattern = re.compile(
            "(" + "|".join(map(re.escape, sorted(self._marks, key=len, reverse=True))) + ")"
        )
        # The same vocabulary without the marks, so that no text can turn into one.
        backend = tokenizer.backend_tokenizer
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        words = {id_: token for id_, token in added.items() if token.content not in self._marks}
        self._plain.add_tokens(list(words.values()))
        self._word_ids = {self._plain.token_to_id(token.content): id_ for id_, token in words.items()}
        # Stands for a mark before a text: some tokenizers put a space before a prompt's first word alone.
        self._any_mark = "" if pieces_apart else uuid.uuid4().hex
        self._plain.add_special_tokens([self._any_mark] if self._any_mark else [])

        self._options: dict[str, bool] = {}
        self._in_parts = False
        # Some vision-language models' templates read only a list of parts, and pass over a plain text.
        self._in_parts = _FIRST not in self._render(("user", _FIRST))
        if self._render(("user", _FIRST)).count(_FIRST) != 1:
            raise DriveLeoError(
                f"The chat template of {tokenizer.name_or_path} does not show a user's text once; choose "
                "another base model."
            )
        if opens_a_thought(self._render(("user", _FIRST))):
            self._options = {"enable_thinking": False}
        opening, reply = self._render(("user", _FIRST)).split(_FIRST)
        if opens_a_thought(reply):
            raise DriveLeoError(
                f"{tokenizer.name_or_path} always thinks before it answers; choose its Instruct variant as "
                f"the base, or only run it with --model hf:{tokenizer.name_or_path}."
            )
        conversation = self._render(("user", _FIRST), ("assistant", _ANSWER), ("user", _SECOND))
        _, before_answer, after_answer, _ = re.split(f"{_FIRST}|{_ANSWER}|{_SECOND}", conversation)
        if reply.startswith(before_answer) and _EMPTY_THOUGHT.fullmatch(reply, len(before_answer)):
            # The template drops this from earlier turns. Kept in all, a turn is the same wherever it stands.
            before_answer = reply
        closing = self.markup(after_answer)
        if not before_answer.startswith(reply) or not closing or not isinstance(closing[0], int):
            raise DriveLeoError(
                f"The chat template of {tokenizer.name_or_path} does not put an answer straight after its "
                "generation prompt and end it with a special token; choose another base model."
            )
        self.end_token: int = closing[0]
        starts = start_token and not pieces_apart and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        starts = starts and not opening.startswith(tokenizer.bos_token)
        self._start = [tokenizer.bos_token_id] if starts else []
        self._opening = self.markup(opening)
        self._reply = self.markup(reply)
        self._answer_lead = before_answer.removeprefix(reply)
        self._next_question = closing[1:]

    def _render(self, *messages: tuple[str, str]) -> str:
        conversation = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._in_parts else text}
            for role, text in messages
        ]
        return str(
            self.tokenizer.apply_chat_template(
                conversation, tokenize=False, add_generation_prompt=True, **self._options
            )
        )

    def markup(self, text: str) -> list[Piece]:
        """Our own or the template's text, in which special tokens count. Never a user's."""
        parts: list[str] = self._mark_pattern.split(text)
        return [self._marks.get(part, part) for part in parts if part]

    def opening(self, system_prompt: str) -> list[Piece]:
        """Everything before the first question's content."""
        if not system_prompt:
            return [*self._start, *self._opening]
        rendered = self._render(("system", _SYSTEM), ("user", _FIRST)).split(_FIRST)[0]
        before, found, after = rendered.partition(_SYSTEM)
        if not found:
            raise DriveLeoError("This model's chat template has no system message; clear system_prompt.")
        if self._render(("system", f"{_SYSTEM} "), ("user", _FIRST)).startswith(rendered):
            system_prompt = system_prompt.strip()  # As this template does.
        return [*self._start, *self.markup(before), system_prompt, *self.markup(after)]

    def question(self, text: str, *, lead: str = "", follows_answer: bool = False) -> list[int]:
        """Up to and including the generation prompt. `lead` is white space left over from the root."""
        before = self._next_question if follows_answer else [_MidText(lead)]
        return self.encode([*before, text.strip(), *self._reply])

    def answer(self, text: str) -> list[int]:
        return self.encode([self._spoken(text), self.end_token])

    def _spoken(self, text: str) -> str:
        text = text.strip() and self._answer_lead + text.strip()
        return _MidText(text) if isinstance(self._reply[-1], str) else text

    def encode(self, pieces: Iterable[Piece]) -> list[int]:
        ids: list[int] = []
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            parts = list(run)
            goes_on = isinstance(parts[0], _MidText)
            ids += self._text_ids("".join(map(str, parts)), goes_on) if is_text else map(int, parts)
        return ids

    def _text_ids(self, text: str, goes_on: bool = False) -> list[int]:
        if goes_on and self._any_mark:
            # Some tokenizers put a space after every mark, which text in mid-run must not get.
            line_break, both = self._line_break, self._text_ids("\n" + text)
            if both[: len(line_break)] == line_break:
                return both[len(line_break) :]
        try:
            ids = self._plain.encode(self._any_mark + text).ids[bool(self._any_mark) :]
        except TypeError:
            raise DriveLeoError(f"{text.strip()[:60]!r} is not valid Unicode; retype it as UTF-8.") from None
        return [self._word_ids.get(id_, id_) for id_ in ids] if self._word_ids else list(ids)

    @cached_property
    def _line_break(self) -> list[int]:
        return self._text_ids("\n")

    def text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def decode(self, ids: Sequence[int]) -> str:
        return self.text(ids).strip()

    def first_tokens(self, word: str) -> list[int]:
        """The tokens with which an answer can start that opens with this word, in any letter case."""
        spellings = (word.lower(), word.capitalize(), word.upper())
        encoded = (self.encode([self._spoken(spelling)]) for spelling in spellings)
        return sorted({ids[0] for ids in encoded if len(ids) == 1})
