"""The question inside a prompt or a conversation, and whether two texts ask the same."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from drive_leo.evaluation.answers.options import options_in
from drive_leo.reasoning import split_reasoning

_CONTROL = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|</?s>|<(?:start|end)_of_\w+>|<(?:pad|bos|eos)>|\[/?INST\]")
_ENDING = re.compile(
    r"<\|(?:im_end|endoftext|eot_id|end|end_of_text)\|>|</s>|<end_of_(?:turn|utterance)>|<eos>"
)
_PICTURE_TAG = re.compile(
    r"</?(?:image|img|video)[_ ]?\d*>|<(?:IMG_CONTEXT|fake_token_around_image|global-img|row_\d+_col_\d+)>",
    re.IGNORECASE,
)
_INLINE_PICTURE = re.compile(r"<img>([^<>]+)</img>")
_USER = re.compile(
    r"(?:^|(?<=>))user(?:\n|<\|end_header_id\|>)|<[|｜]user[|｜]>|\[INST\]"
    r"|(?:^|(?<=[\s>]))(?-i:USER|User|Human): ?|^### (?:instruction|human|user):",
    re.IGNORECASE | re.MULTILINE,
)
_ASSISTANT = re.compile(
    r"(?:assistant|^model|(?<=>)model)(?:\n|<\|end_header_id\|>|\Z)|<[|｜]assistant[|｜]>|\[/INST\]"
    r"|(?:### )?assistant:|### response:",
    re.IGNORECASE | re.MULTILINE,
)
_ECHO = re.compile(
    r"(?:<[^<>\s]{1,40}>\s*)*(?:(?:system|user|assistant)(?:\n|<\|end_header_id\|>)|(?:USER|User): |\[INST\]"
    r"|A chat between)"
)
_USERS, _MODELS = ("user", "human"), ("assistant", "gpt", "model", "bot")
_MEDIA = ("image", "image_url", "video", "path", "url")


class Asked(NamedTuple):
    """`reply` is the turn that a conversation ends on. `opened` says that the prompt began the reasoning."""

    question: str
    reply: str = ""
    pictures: tuple[str, ...] = ()
    opened: bool = False


def without_ending(text: str) -> str:
    """A model's text, up to an end token that its tool left in."""
    return _ENDING.split(text, 1)[0].strip() if "<" in text else text


def without_prompt(text: str) -> str:
    """A script that decodes all of the ids keeps the chat in front of the answer."""
    return _ASSISTANT.split(text)[-1].strip() if _ECHO.match(text) else text


@lru_cache(maxsize=1 << 12)
def in_prompt(prompt: str) -> Asked:
    """The user's last turn in a rendered chat, or else the whole text, without its pictures' places."""
    pictures, opened = tuple(_INLINE_PICTURE.findall(prompt)), False
    if starts := [found.end() for found in _USER.finditer(prompt)]:
        prompt, *after = _ASSISTANT.split(prompt[starts[-1] :], 1)
        opened = not split_reasoning("".join(after), whole=True).ended
    text = _PICTURE_TAG.sub("", _CONTROL.sub("", _INLINE_PICTURE.sub("", prompt)))
    return Asked(text.strip(), pictures=pictures, opened=opened)


def pictures_in(value: Any) -> Iterator[str]:
    """Paths or addresses, from a text, a list of them, or objects that hold them."""
    if isinstance(value, list | tuple):
        for part in value:
            yield from pictures_in(part)
    elif isinstance(value, dict) and value.get("type") != "text":
        named = [value[key] for key in _MEDIA if value.get(key)]
        yield from pictures_in(
            named or (str(value["bytes"] or "") if "bytes" in value else [*value.values()])
        )
    elif isinstance(value, str) and value.strip():
        yield value.strip()


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def in_conversation(turns: list[Any]) -> Asked:
    """From `messages` or `conversations`, whose content is text or a list of parts."""
    question, reply, pictures = "", "", []
    for turn in (turn for turn in turns if isinstance(turn, dict)):
        role, content = (
            str(turn.get("role", turn.get("from"))).casefold(),
            turn.get("content", turn.get("value")),
        )
        parts = content if isinstance(content, list) else [content]
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        text = "\n".join(each for each in texts if isinstance(each, str))
        if role in _USERS:
            asked = in_prompt(text)
            question, reply = asked.question, ""
            pictures += [*asked.pictures, *pictures_in([part for part in parts if isinstance(part, dict)])]
        elif role in _MODELS:
            reply = text
    return Asked(question, reply, tuple(pictures))


def _plain(question: str) -> str:
    return " ".join(_PICTURE_TAG.sub(" ", unicodedata.normalize("NFKC", question)).casefold().split())


@lru_cache(maxsize=1 << 14)
def letters(text: str) -> str:
    """A text without its case, spaces and punctuation."""
    return "".join(re.findall(r"\w+", _plain(text)))


@lru_cache(maxsize=1 << 14)
def heart(question: str) -> str:
    """The first sentence that ends in a question mark, which other tools' instructions leave alone."""
    before, mark, _ = question.partition("?")
    return letters(re.split(r"[.:!>\]]\s|\n", before)[-1] if mark else question.strip().partition("\n")[0])


@lru_cache(maxsize=1 << 14)
def has_instructions_around(carried: str, question: str) -> bool:
    """Whether a text is the question with more around it, which asks and offers nothing more."""
    if offered := options_in(question):
        same = [*map(letters, options_in(carried).values())] == [*map(letters, offered.values())]
        if same and heart(carried) == heart(question):
            return True
    question = _plain(question)
    before, found, after = _plain(carried).partition(question)
    whole = question[-1:] in ".?!" and before.rstrip()[-1:] in ".:>]!"
    return bool(found and whole and "?" not in before + after and not options_in(f"{before} {after}"))
