"""One sample of a conversations file, in the layouts of LLaVA, ShareGPT, ms-swift, TRL and OpenAI."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.tables import clean_text, with_numbers

from ..common.states import literal

_TURNS = ("conversations", "messages", "conversation")
_QUERIES = ("query", "instruction", "problem", "prompt")
SAMPLE_KEYS = (*_TURNS, *_QUERIES)
_RESPONSES = ("response", "output", "completion", "chosen", "solution", "answer", "ground_truth")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_ASKING, _ANSWERING, _SYSTEM = (
    ("human", "user"),
    ("gpt", "assistant", "bot", "model"),
    ("system", "developer"),
)
# ms-swift's, OpenAI's, and Axolotl's ways to say that a turn is not learnt.
_LEARN_KEYS = ("loss", "loss_scale", "weight", "train", "training")


@dataclass
class Turn:
    """The question has a placeholder for each picture or video."""

    question: str
    answer: str = ""
    reasoning: str = ""
    learn: bool = True


class Keys:
    """An object's keys that hold something. Whatever is not taken is `left`, to be named."""

    def __init__(self, record: object, what: str) -> None:
        if not isinstance(record, dict):
            raise DriveLeoError(f"expected an object for {what}; it must be in LLaVA's layout.")
        self.given = {key.casefold() for key in record}
        self.left = {key: value for key, value in record.items() if value not in (None, "", [], {})}
        self._spelled: dict[str, str] = {key.casefold(): key for key in self.left}

    def name(self, *names: str) -> str | None:
        """The first of them that is there, as it is spelled."""
        for name in names:
            if (key := self._spelled.get(name, name)) in self.left:
                return key
        return None

    def peek(self, *names: str) -> Any:
        return self.left.get(self.name(*names))

    def take(self, *names: str) -> Any:
        return self.left.pop(self.name(*names), None)

    def text(self, *names: str) -> str:
        if not isinstance(self.peek(*names), str | None):
            raise DriveLeoError(f"{self.name(*names)} holds no text; give plain text.")
        return clean_text(self.take(*names) or "")

    def flag(self, *names: str) -> bool:
        """False if one of them says so. A weight that is neither 0 nor 1 is left."""
        said = []
        for name in self.given.intersection(names):
            value = with_numbers(self.peek(name))
            value = {"true": 1, "false": 0}.get(value.casefold()) if isinstance(value, str) else value
            if value in (0, 1):
                self.take(name)
                said.append(value)
        return all(said)


def _kind(part: object) -> str:
    kind = "text"
    if isinstance(part, dict):
        named = part.get("type") or next((key for key, value in part.items() if value is not None), "text")
        kind = str(named).removesuffix("_url").removeprefix("input_").removeprefix("output_")
    if kind not in ("text", "image", "video", *_REASONING):
        raise DriveLeoError(f"a turn has a part of the type {kind!r}; only text, image and video are read.")
    return kind


def _as_messages(entry: object, role: str) -> Iterator[object]:
    """A text, a message, or a list of messages or of ShareGPT's pairs."""
    for one in entry if isinstance(entry, list) else [entry] * (entry is not None):
        if not isinstance(one, dict):
            yield {"role": role, "content": one}
        elif one.keys().isdisjoint(("role", "from")) and not one.keys().isdisjoint(_ASKING):
            spoken = sorted(one.items(), key=lambda item: item[0] in _ANSWERING)
            yield from ({"role": who, "content": said} for who, said in spoken)
        else:
            yield one


class Sample:
    """`parts` are the pictures and videos within its turns, and `unused` those turns' other keys."""

    def __init__(self, record: object) -> None:
        self.keys = Keys({"messages": record} if isinstance(record, list) else record, "a sample")
        self.parts: dict[str, list[Any]] = {"image": [], "video": []}
        self.unused: list[str] = []
        self.turns: list[Turn] = []
        self._systems: list[str] = []
        self._open = False
        if self.keys.given.isdisjoint(SAMPLE_KEYS):
            raise DriveLeoError(
                f"it has no conversations, messages or query (found {', '.join(list(self.keys.left)[:8])}); "
                "for rows of questions and answers, use `drive-leo prepare table`."
            )
        for message in self._messages():
            self._add(Keys(message, "a turn"))
        self._finish()
        self.system = "\n".join(self._systems or [self.keys.text("system", "system_prompt")])

    def _messages(self) -> Iterator[object]:
        if turns := literal(self.keys.take(*_TURNS)):
            if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
                raise DriveLeoError("its conversation is no list of turns; it must be in LLaVA's layout.")
            yield from _as_messages(turns, "user")
            return
        for pair in literal(self.keys.take("history")) or ():
            if not isinstance(pair, list) or len(pair) != 2:
                raise DriveLeoError(
                    "its history is no list of pairs; give a question and its answer in each."
                )
            yield from ({"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]})
        if isinstance(query := self.keys.take(*_QUERIES), str):
            query = f"{query}\n{self.keys.text('input')}"
        yield from _as_messages(query, "user")

    def _content(self, message: Keys, answering: bool) -> tuple[str, str]:
        """Its text and its reasoning."""
        content, texts, thoughts = message.take("value", "content"), [], [message.text(*_REASONING)]
        for part in content if isinstance(content, list) else [content or ""]:
            if (kind := _kind(part)) in self.parts:
                if answering:
                    raise DriveLeoError(f"an answer holds an {kind} part, but answers are text; remove it.")
                self.parts[kind].append(part)
                texts.append(f"<{kind}>")
            else:
                said = part.get(kind) or part.get("text") or "" if isinstance(part, dict) else part
                (texts if kind == "text" else thoughts).append(str(said))
        return clean_text("\n".join(texts)), clean_text("\n".join(thoughts))

    def _add(self, message: Keys) -> None:
        role = message.text("from", "role")
        if message.name("tool_calls", "function_call"):
            raise DriveLeoError("a turn calls a tool, for which a scene has no place; remove it.")
        if not role or message.given.isdisjoint(("value", "content")):
            found = ", ".join(sorted(message.given)) or "nothing"
            raise DriveLeoError(f"a turn has the keys {found}; give from and value, or role and content.")
        text, reasoning = self._content(message, role.casefold() in _ANSWERING)
        learn = message.flag(*_LEARN_KEYS)
        self.unused += message.left
        if role.casefold() in _SYSTEM and not self.turns:
            self._systems += filter(None, [text])
            return
        if role.casefold() not in (_ANSWERING if self._open else _ASKING):
            number = 2 * len(self.turns) + 1 - self._open
            raise DriveLeoError(f"turn {number} is from {role!r}; turns must go human, gpt, human.")
        if self._open:
            self.turns[-1] = Turn(self.turns[-1].question, text, reasoning, learn)
        else:
            self.turns.append(Turn(text))
        self._open = not self._open

    def _finish(self) -> None:
        """What the sample's own keys say of its last answer."""
        if not self.turns:
            return
        if not self.turns[-1].answer and (given := self.keys.take(*_RESPONSES)) is not None:
            self._open = True
            for message in _as_messages(given if _is_spoken(given) else _written(given), "assistant"):
                self._add(Keys(message, "an answer"))
        last = self.turns[-1]
        if not last.reasoning and isinstance(self.keys.peek(*_REASONING), str):
            last.reasoning = self.keys.text(*_REASONING)
        # For KTO, false marks an answer that is wrong. A number under these names is a class.
        if isinstance(self.keys.peek("label", "kto_tag"), bool):
            last.learn = self.keys.take("label", "kto_tag") and last.learn


def _is_spoken(value: object) -> bool:
    first = value[0] if isinstance(value, list) else value
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from"))


def _written(value: object) -> str:
    """A solution may be a number, a truth value, a path or a box."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    return value if isinstance(value, str) else json.dumps(with_numbers(value), ensure_ascii=False)
