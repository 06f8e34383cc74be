"""One sample of a conversations file, as LLaVA, InternVL, Qwen, LLaMA-Factory and OpenAI write it."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from drive_leo.errors import DriveLeoError
from drive_leo.media.video import VIDEO_SUFFIXES
from drive_leo.tables import clean_text

from ..common.clocks import parse_time
from ..common.details import DETAILS_KEY
from ..common.paths import IMAGE_SUFFIXES
from ..common.records import Record, Text

# <image>, <image_01>, <|image_1|> and Qwen's own, after a label or not. The first Qwen-VL's holds the path.
PLACEHOLDER = re.compile(
    r"(?:\b(?:Frame|Image|Picture)[- ]?\d+: ?)?(?:<\|vision_start\|>)?"
    r"(?:<\|?(image|video)(?:[_ -]?\d+|_pad|_placeholder)?\|?>|<img>([^<>]+)</img>)(?:<\|vision_end\|>)? ?\n?"
)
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
    if isinstance(value, dict) and all(map(PLACEHOLDER.fullmatch, value)):
        return _names(list(value.values()))
    if isinstance(value, dict):
        keys = ("image", "image_url", "video", "video_url", "url", "path")
        return _names(next((value[key] for key in keys if value.get(key)), None))
    if value is not None and not isinstance(value, str):
        raise DriveLeoError(f"{value!r} is not a file's name; give its path.")
    return [value] if value else []


def _names_media(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_names_media, value))
    return isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)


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

    def _listed(self, kind: str, *entries: Any) -> list[Any]:
        """What the turns' parts name, or else the first of the sample's own entries that is filled."""
        parts = [part for message in self.messages for part in message.parts if _kind(part) == kind]
        entry = [part for part in parts if _names(part)] or next(filter(None, entries), [])
        return entry if isinstance(entry, list) else [entry]

    def media(self) -> tuple[list[str], list[str]]:
        """The names of its images, and of its video or that video's frames."""
        images = _names(self._listed("image", self.image, self.images))
        tags = [list(PLACEHOLDER.finditer(question)) for question, _ in self.exchanges()]
        images = images or [tag[2] for asked in tags for tag in asked if tag[2]]
        if (
            0
            < len(images)
            < (most := max((sum(t[1] == "image" for t in asked) for asked in tags), default=0))
        ):
            raise DriveLeoError(
                f"a turn has {most} image tags, but the sample names {len(images)}; name every image."
            )
        clips = self._listed("video", self.video, self.videos)
        several = len(clips) > 1 and not all(isinstance(clip, str) for clip in clips)
        if several or (images and _names(clips)):
            raise DriveLeoError("it names a video beside other files, but a scene is one clip; keep one.")
        if not images and not _names(clips):
            self._refuse_blindness()
        return images, _names(clips)

    def stretch(self) -> tuple[float, float | None]:
        """The seconds at which the sample's part of its video starts and ends."""
        holders = [clip for clip in self._listed("video", self.video, self.videos) if isinstance(clip, dict)]
        keys = {key: value for one in (self.model_extra or {}, *holders) for key, value in one.items()}
        start, end = (
            next((parse_time(str(keys[name])) for name in names if keys.get(name) not in (None, "")), None)
            for names in (("video_start", "start_time", "start"), ("video_end", "end_time", "end"))
        )
        if end is not None and end < (start or 0):
            raise DriveLeoError(f"its video ends at {end:g} s, before it starts; mend the times.")
        return start or 0.0, end

    def _refuse_blindness(self) -> None:
        """A sample that was meant to have pictures must not train as text alone."""
        others = (self.model_extra or {}).items()
        stray = next((k for k, v in others if (v and _MEDIA_KEY.fullmatch(k)) or _names_media(v)), None)
        remedy = f"rename its key {stray!r} to image or video" if stray else "name it under image or video"
        for question, _ in self.exchanges():
            if tag := PLACEHOLDER.search(question):
                raise DriveLeoError(f"the text has <{tag[1]}>, but no {tag[1]} is named; {remedy}.")
        if stray:
            raise DriveLeoError(f"no image or video is named; {remedy}.")
