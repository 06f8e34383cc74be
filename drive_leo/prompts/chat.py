"""A model's chat template, taken apart so that prompts are joined from segments and never searched."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

from drive_leo.errors import DriveLeoError

Piece = str | int
"""Text, which can only ever become ordinary tokens, or a token's id."""

_SYSTEM, _FIRST, _ANSWER, _SECOND = "SYSTEMTEXT", "FIRSTQUESTION", "FIRSTANSWER", "SECONDQUESTION"


class ChatFormat:
    """The template's markup around a system prompt, a question and an answer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._marks: dict[str, int] = tokenizer.get_added_vocab()
        self._mark_pattern = re.compile(
            "(" + "|".join(map(re.escape, sorted(self._marks, key=len, reverse=True))) + ")"
        )
        # The same vocabulary without the added tokens, so that no text can turn into one.
        backend = tokenizer.backend_tokenizer
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer

        opening, reply = self._render(("user", _FIRST)).split(_FIRST)
        conversation = self._render(("user", _FIRST), ("assistant", _ANSWER), ("user", _SECOND))
        _, before_answer, after_answer, _ = re.split(f"{_FIRST}|{_ANSWER}|{_SECOND}", conversation)
        closing = self.markup(after_answer)
        if not before_answer.startswith(reply) or not closing or not isinstance(closing[0], int):
            raise DriveLeoError(
                f"The chat template of {tokenizer.name_or_path} does not put an answer straight after its "
                "generation prompt and end it with a special token; choose another base model."
            )
        self.end_token: int = closing[0]
        self._opening = self.markup(opening)
        self._reply = self.markup(reply)
        self._answer_lead = before_answer.removeprefix(reply)
        self._next_question = closing[1:]

    def _render(self, *messages: tuple[str, str]) -> str:
        conversation = [{"role": role, "content": content} for role, content in messages]
        return str(
            self.tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        )

    def markup(self, text: str) -> list[Piece]:
        """Our own or the template's text, in which special tokens count. Never a user's."""
        return [self._marks.get(part, part) for part in self._mark_pattern.split(text) if part]

    def opening(self, system_prompt: str) -> list[Piece]:
        """Everything before the first question's content."""
        if not system_prompt:
            return list(self._opening)
        rendered = self._render(("system", _SYSTEM), ("user", _FIRST)).split(_FIRST)[0]
        before, found, after = rendered.partition(_SYSTEM)
        if not found:
            raise DriveLeoError("This model's chat template has no system message; clear system_prompt.")
        return [*self.markup(before), system_prompt, *self.markup(after)]

    def question(self, text: str, *, lead: str = "", follows_answer: bool = False) -> list[int]:
        """Up to and including the generation prompt. `lead` is white space left over from the root."""
        return self.encode([*(self._next_question if follows_answer else [lead]), text.strip(), *self._reply])

    def answer(self, text: str) -> list[int]:
        text = text.strip()
        return self.encode([text and self._answer_lead + text, self.end_token])

    def encode(self, pieces: Iterable[Piece]) -> list[int]:
        ids: list[int] = []
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            parts = list(run)
            ids += self._text_ids("".join(map(str, parts))) if is_text else map(int, parts)
        return ids

    def _text_ids(self, text: str) -> list[int]:
        try:
            return list(self._plain.encode(text).ids)
        except TypeError:
            raise DriveLeoError(f"{text[:60]!r} is not valid Unicode; retype it as UTF-8.") from None

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True)).strip()

    def first_tokens(self, word: str) -> list[int]:
        """The tokens with which an answer can start that opens with this word, in any letter case."""
        spellings = (word.lower(), word.capitalize(), word.upper())
        encoded = (self._text_ids(self._answer_lead + spelling) for spelling in spellings)
        return sorted({ids[0] for ids in encoded if len(ids) == 1})
