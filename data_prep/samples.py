"""One sample of a conversations file, as LLaVA, InternVL, Qwen, LLaMA-Factory and OpenAI write it."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from drive_leo.errors import DriveLeoError
from drive_leo.tables import clean_text

from .details import DETAILS_KEY
from .records import Record, Text

PLACEHOLDER = re.compile(r"(?:\b(?:Frame|Image)[- ]?\d+: ?)?<(image|video)> ?\n?")
TURNS_KEYS = ("conversations", "messages")
_ROLES = {"human": "asks", "user": "asks", "gpt": "answers", "assistant": "answers"}
_SYSTEM_ROLES = ("system", "developer")
_MEDIA_KEY = re.compile(
    r"(?:image|img|picture|video|frame)s?(?:_?(?:path|file|name|url|list)s?)?", re.IGNORECASE
)


def _names(value: object) -> list[str]:
    """The files in a media entry: a name, an object that holds one, or lists of those."""
    if isinstance(value, list):
        return [name for item in value for name in _names(item)]
    if isinstance(value, dict):
        keys = ("image", "image_url", "video", "video_url", "url", "path")
        return _names(next((value[key] for key in keys if value.get(key)), None))
    if value is not None and not isinstance(value, str):
        raise DriveLeoError(f"{value!r} is not a file's name; give its path.")
    return [value] if value else []


def _kind(part: object) -> str:
    """`text`, `image` or `video`, for one part of a message's content."""
    kind = "text"
    if isinstance(part, dict):
        kind = str(part.get("type") or next(iter(part), "")).removesuffix("_url").rpartition("_")[2]
    if kind not in ("text", "image", "video"):
        raise DriveLeoError(f"a turn has a part of the type {kind!r}; only text, image and video are read.")
    return kind


class _Message(Record):
    role: Text = Field(validation_alias=AliasChoices("from", "role"))
    content: str | list[str | dict[str, Any]] | None = Field(
        validation_alias=AliasChoices("value", "content")
    )

    @property
    def parts(self) -> list[Any]:
        return self.content if isinstance(self.content, list) else [self.content or ""]

    @property
    def text(self) -> str:
        """With a placeholder for each picture or video."""
        texts = (part if isinstance(part, str) else str(part.get("text") or "") for part in self.parts)
        kinds = map(_kind, self.parts)
        return clean_text(
            "\n".join(t if k == "text" else f"<{k}>" for t, k in zip(texts, kinds, strict=True))
        )


class Sample(Record):
    model_config = ConfigDict(extra="allow")

    id: Text | None = None
    image: Any = None
    images: Any = None
    video: Any = None
    videos: Any = None
    messages: list[_Message] = Field(validation_alias=AliasChoices(*TURNS_KEYS))
    details: Any = Field(None, validation_alias=DETAILS_KEY)

    @property
    def has_system_prompt(self) -> bool:
        return any(message.role.lower() in _SYSTEM_ROLES for message in self.messages)

    def exchanges(self) -> Iterator[tuple[str, str]]:
        """Each question, with its placeholders, and its answer. The last may go without one."""
        spoken = [message for message in self.messages if message.role.lower() not in _SYSTEM_ROLES]
        for index, message in enumerate(spoken):
            if _ROLES.get(message.role.lower()) != ("asks", "answers")[index % 2]:
                raise DriveLeoError(
                    f"turn {index + 1} is from {message.role!r}; turns must go human, gpt, human."
                )
        texts = [message.text for message in spoken] + [""]
        return zip(texts[:-1:2], texts[1::2], strict=False)

    def _listed(self, kind: str, *entries: object) -> list[Any]:
        """What the turns' parts name, or else the first of the sample's own entries that is filled."""
        parts = [part for message in self.messages for part in message.parts if _kind(part) == kind]
        entry = [part for part in parts if _names(part)] or next(filter(None, entries), [])
        return entry if isinstance(entry, list) else [entry]

    def media(self) -> tuple[list[str], list[str]]:
        """The names of its images, and of its video or that video's frames."""
        images = _names(self._listed("image", self.image, self.images))
        clips = self._listed("video", self.video, self.videos)
        several = len(clips) > 1 and not all(isinstance(clip, str) for clip in clips)
        if several or (images and _names(clips)):
            raise DriveLeoError("it names a video beside other files, but a scene is one clip; keep one.")
        if not images and not _names(clips):
            self._refuse_blindness()
        return images, _names(clips)

    def _refuse_blindness(self) -> None:
        """A sample that was meant to have pictures must not train as text alone."""
        stray = next(
            (key for key, value in (self.model_extra or {}).items() if value and _MEDIA_KEY.fullmatch(key)),
            None,
        )
        remedy = f"rename its key {stray!r} to image or video" if stray else "name it under image or video"
        for question, _ in self.exchanges():
            if tag := PLACEHOLDER.search(question):
                raise DriveLeoError(f"the text has <{tag[1]}>, but no {tag[1]} is named; {remedy}.")
        if stray:
            raise DriveLeoError(f"no image or video is named; {remedy}.")
