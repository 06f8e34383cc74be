"""A model's chat template, taken apart so that prompts are joined from segments and never searched."""

import copy
import re
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from drive_leo.errors import DriveLeoError
from drive_leo.reasoning import CLOSING, OPENING

Piece = str | int
"""Text, which can only ever become ordinary tokens, or a token's id."""

_SYSTEM, _FIRST, _ANSWER, _SECOND = "SYSTEMTEXT", "FIRSTQUESTION", "FIRSTANSWER", "SECONDQUESTION"
_EMPTY_THOUGHT = re.compile(r"(<think>\s*</think>\s*)?")
_LAST_THOUGHT = re.compile(r" ?<think>\s*(</think>\s*)?$")
_SWITCH = (
    "{% if add_generation_prompt and enable_thinking is defined %}"
    "{{ LEAD + ('<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n') }}{% endif %}"
)
_GROUNDING = re.compile(r"(</?(?:box|ref|quad)>|<\|(?:box|object_ref|quad)_(?:start|end)\|>)")
"""The marks that an answer's own text may hold. None of them opens or ends a turn, or stands for a frame."""


class Markup(str):
    """Our own words among a user's, in which special tokens count."""


class _MidText(str):
    """Text that follows other text, and not a mark."""


def is_control(token: AddedToken) -> bool:
    """Tokenizers leave marks such as `<think>` unflagged, and also add plain words and punctuation."""
    return bool(token.special or token.content[0] in "<[")


def opens_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPENING)


class ChatFormat:
    """The template's markup around a system prompt, a question and an answer.

    With `start_token`, a prompt opens with what the tokenizer puts before any text, as a processor's does.
    `pieces_apart` tokenises each run of text as if it began the prompt, for models that were trained so.

    `thinks` says that a prompt opens a thought, `reasons` that the model may write one, and `can_think`
    that its own template knows of them. `options` are what the template is told.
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

        kept = {OPENING, CLOSING, *filter(_GROUNDING.fullmatch, self._marks)}
        self._unspoken = {id_ for id_, token in added.items() if token.special and token.content not in kept}

        self.options: dict[str, bool] = {}
        self._in_parts = False
        # Some vision-language models' templates read only a list of parts, and pass over a plain text.
        self._in_parts = _FIRST not in self._render(("user", _FIRST))
        if self._render(("user", _FIRST)).count(_FIRST) != 1:
            raise DriveLeoError(
                f"The chat template of {tokenizer.name_or_path} does not show a user's text once; choose "
                "another base model."
            )
        opening = self._render(("user", _FIRST)).split(_FIRST)[0]
        starts = start_token and not pieces_apart and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        starts = starts and not opening.startswith(tokenizer.bos_token)
        self._start = [tokenizer.bos_token_id] if starts else []
        self.can_think = OPENING in str(tokenizer.chat_template)
        self._variants: dict[bool | None, ChatFormat] = {None: self}
        self._read_template(None)

    def thinking(self, think: bool | None) -> "ChatFormat":
        """The same format with reasoning on, off, or as the model has it."""
        if think not in self._variants:
            variant = copy.copy(self)
            variant._read_template(think)
            self._variants[think] = variant
        return self._variants[think]

    def teach_to_think(self) -> None:
        """Give a template that knows no thoughts the usual switch. A run saves it with its tokenizer."""
        template = self.tokenizer.chat_template.removesuffix("\n")
        self.tokenizer.chat_template = template + _SWITCH.replace("LEAD", repr(self._thought_lead))
        self._variants = {None: self}
        self._read_template(None)

    def _read_template(self, think: bool | None) -> None:
        tokenizer = self.tokenizer

        def prompt(**options: bool) -> str:
            self.options = options
            return self._render(("user", _FIRST))

        usual, unthinking = prompt(), prompt(enable_thinking=False)
        always = opens_a_thought(unthinking)
        if always and think is False:
            raise DriveLeoError(
                f"{tokenizer.name_or_path} always thinks before it answers; for this, choose its Instruct "
                "variant."
            )
        self.thinks = bool(think or always)
        told = think is not None or opens_a_thought(usual)
        self.reasons = self.thinks or (not told and usual != unthinking)
        opening, reply = prompt(**{"enable_thinking": self.thinks} if told else {}).split(_FIRST)
        header = _LAST_THOUGHT.sub("", reply)
        reply = header if self.thinks else reply
        conversation = self._render(("user", _FIRST), ("assistant", _ANSWER), ("user", _SECOND))
        _, before_answer, after_answer, _ = re.split(f"{_FIRST}|{_ANSWER}|{_SECOND}", conversation)
        self._thought_lead = before_answer.removeprefix(header)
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
        self._opening = self.markup(opening)
        self._header, self._reply = self.markup(header), self.markup(reply)
        self._answer_lead = before_answer.removeprefix(reply)
        self._next_question = closing[1:]

    def _render(self, *messages: tuple[str, str]) -> str:
        conversation = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._in_parts else text}
            for role, text in messages
        ]
        return str(
            self.tokenizer.apply_chat_template(
                conversation, tokenize=False, add_generation_prompt=True, **self.options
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

    def question(
        self, *parts: str, lead: str = "", follows_answer: bool = False, before_thought: bool = False
    ) -> list[int]:
        """Up to and including the generation prompt. `lead` is white space left over from the root."""
        before = self._next_question if follows_answer else [_MidText(lead)]
        return self.encode(
            [*before, *self._pieces(parts), *(self._header if before_thought else self._reply)]
        )

    def answer(self, *parts: str) -> list[int]:
        pieces = self._pieces(parts, _GROUNDING)
        return self.encode([self._spoken(self._answer_lead if pieces else ""), *pieces, self.end_token])

    def thought_opening(self) -> list[int]:
        return self.encode([_MidText(self._thought_lead), *self.markup(f"{OPENING}\n")])

    def reasoned_answer(self, reasoning: Sequence[str], answer: Sequence[str]) -> list[int]:
        """What follows `thought_opening`."""
        thought, said = self._pieces(reasoning, _GROUNDING), self._pieces(answer, _GROUNDING)
        return self.encode([_MidText(), *thought, *self.markup(f"\n{CLOSING}\n\n"), *said, self.end_token])

    def _pieces(self, parts: Sequence[str], marks: re.Pattern[str] | None = None) -> list[Piece]:
        """A user's text without the white space around it. Only Markup and `marks` become special tokens."""
        first, last = 0, len(parts) - 1
        pieces: list[Piece] = []
        for index, part in enumerate(parts):
            if isinstance(part, Markup):
                pieces += self.markup(part)
                continue
            part = part.lstrip() if index == first else part
            part = part.rstrip() if index == last else part
            runs: list[str] = marks.split(part) if marks else [part]
            pieces += [self._marks.get(run, run) if n % 2 else run for n, run in enumerate(runs) if run]
        return pieces

    def _spoken(self, text: str) -> str:
        return _MidText(text) if isinstance(self._reply[-1], str) else text

    def encode(self, pieces: Iterable[Piece]) -> list[int]:
        ids: list[int] = []
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            parts = list(run)
            goes_on = isinstance(parts[0], _MidText)
            ids += self._text_ids("".join(map(str, parts)), goes_on) if is_text else map(int, parts)
        return ids

    def _text_ids(self, text: str, goes_on: bool = False) -> list[int]:
        if not text:
            return []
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
        """Without special tokens, but for the marks of thoughts and boxes."""
        return str(self.tokenizer.decode([each for each in ids if each not in self._unspoken]))

    def decode(self, ids: Sequence[int]) -> str:
        return self.text(ids).strip()

    def first_tokens(self, word: str) -> list[int]:
        """The tokens with which an answer can start that opens with this word, in any letter case."""
        spellings = (word.lower(), word.capitalize(), word.upper())
        encoded = (self.encode([self._spoken(self._answer_lead + spelling)]) for spelling in spellings)
        return sorted({ids[0] for ids in encoded if len(ids) == 1})


class EstimatedChat(ChatFormat):
    """Counts ChatML at four characters a token, where the tokenizer is out of reach. Its ids mean nothing."""

    def __init__(self) -> None:
        self._marks, self._variants, self.end_token = {}, {None: self}, 0
        self._answer_lead = self._thought_lead = ""
        self._header = self._reply = [0] * 5
        self._next_question = [0] * 4
        self.can_think = True
        self._read_template(None)

    def _read_template(self, think: bool | None) -> None:
        self.thinks = self.reasons = bool(think)

    def markup(self, text: str) -> list[Piece]:
        return [0] if text else []

    def opening(self, system_prompt: str) -> list[Piece]:
        return [system_prompt, *[0] * (8 if system_prompt else 3)]

    def encode(self, pieces: Iterable[Piece]) -> list[int]:
        return [0] * sum(-(-len(piece) // 4) if isinstance(piece, str) else 1 for piece in pieces)
