"""The pictures or the video that a sample names, and what its keys say of them."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.media.video import VIDEO_SUFFIXES
from drive_leo.tables import with_numbers

from ..common.camera_names import is_camera
from ..common.clocks import parse_time, unix_seconds
from ..common.named_media import WHOLE, is_picture
from .labels import PLACEHOLDER
from .samples import Keys, Sample

_FILE_KEYS = ("image", "image_url", "video", "video_url", "url", "path", "source", "bytes")
_MEDIA_KEY = re.compile(
    r"(?:image|img|picture|video|frame)s?(?:_?(?:path|file|name|url|list)s?)?", re.IGNORECASE
)
_SIZE_KEYS = ("width", "height", "width_list", "height_list")


@dataclass(frozen=True)
class Media:
    """`clip` is true where the `names` are given as a video. `step` is the seconds between pictures."""

    names: tuple[str, ...] = ()
    clip: bool = False
    cameras: tuple[str, ...] | None = None
    seconds: tuple[float, ...] | None = None
    step: float | None = None
    stretch: tuple[float, float | None] = WHOLE


def _named(value: object, camera: str | None = None) -> list[tuple[str, str | None]]:
    """The files in a media entry, each with its camera: a name, an object that holds some, or lists."""
    if isinstance(value, list):
        return [pair for item in value for pair in _named(item, camera)]
    if isinstance(value, dict):
        if value.get("data") and "media_type" in value:
            return [(f"data:{value['media_type']};base64,{value['data']}", camera)]
        if all(map(PLACEHOLDER.fullmatch, value)):
            return _named(list(value.values()))
        if value.keys() & {*_FILE_KEYS, "type"}:
            camera = value.get("camera") or value.get("view") or camera
            return _named(next((value[key] for key in _FILE_KEYS if value.get(key)), None), camera)
        return [pair for key, inner in value.items() for pair in _named(inner, key)]
    if value is not None and not isinstance(value, str):
        raise DriveLeoError(f"{value!r} is not a file's name; give its path.")
    return [(value, camera)] if value else []


def _listed(sample: Sample, kind: str) -> list[Any]:
    """What the turns' parts name, or else the sample's own entry."""
    entry = [part for part in sample.parts[kind] if _named(part)] or sample.keys.take(kind, f"{kind}s")
    return entry if isinstance(entry, list) else [entry]


def _number(keys: Keys, *names: str) -> float | None:
    value = with_numbers(keys.peek(*names))
    return float(keys.take(*names)) if type(value) in (int, float) and 0 < value < math.inf else None


def _stretch(keys: Keys) -> tuple[float, float | None]:
    """The seconds at which the sample's part of its video starts and ends."""
    start, end = (
        parse_time(keys.text(*names)) if keys.name(*names) else None
        for names in (("video_start", "start_time", "start"), ("video_end", "end_time", "end"))
    )
    if end is not None and end < (start or 0):
        raise DriveLeoError(f"its video ends at {end:g} s, before it starts; mend the times.")
    return start or 0.0, end


def _for_each(keys: Keys, count: int, kinds: tuple[type, ...], *names: str) -> list[Any] | None:
    """A list that has a value for each picture."""
    values = with_numbers(keys.peek(*names))
    if isinstance(values, list) and len(values) == count and all(type(one) in kinds for one in values):
        keys.take(*names)
        return values
    return None


def _refuse_dropping(sample: Sample, names: Collection[str], ignored: Collection[str]) -> None:
    """A sample must not train without a picture that it was meant to have."""
    own = {name.rpartition("/")[2] for name in names}
    for key, value in sample.keys.left.items():
        held = list(value.values()) if isinstance(value, dict) else value if type(value) is list else [value]
        if key in ignored or key.startswith("rejected"):
            continue
        filmed = any(isinstance(one, str) and one.lower().endswith(VIDEO_SUFFIXES) for one in held)
        if not names and (_MEDIA_KEY.fullmatch(key) or filmed or is_picture(held)):
            raise DriveLeoError(f"no image or video is named; rename its key {key!r} to image or video.")
        if is_picture(held) and not own.issuperset(name.rpartition("/")[2] for name, _ in _named(held)):
            raise DriveLeoError(
                f'its key {key!r} names another picture; put it with the others, as in "image": '
                f'{{"front": ..., "{key}": ...}}, or drop it with --ignore-key {key}.'
            )
    if sample.keys.name("audio", "audios") not in (None, *ignored):
        raise DriveLeoError("it has sound, for which a scene has no place; --ignore-key leaves that out.")


def find_named(sample: Sample, ignored: Collection[str]) -> Media:
    keys, texts = sample.keys, [sample.system, *(turn.question for turn in sample.turns)]
    tags = [list(PLACEHOLDER.finditer(text)) for text in texts]
    images = _named(_listed(sample, "image")) or [(tag[2], None) for own in tags for tag in own if tag[2]]
    clips = _listed(sample, "video")
    if not images and not _named(clips):
        views = [key for key, value in keys.left.items() if is_camera(key) and is_picture(value)]
        images = _named({key: keys.left.pop(key) for key in views if key not in ignored})
    if (len(clips) > 1 and not all(isinstance(clip, str) for clip in clips)) or (images and _named(clips)):
        raise DriveLeoError("it names a video beside other files, but a scene is one clip; keep one.")
    named = images or _named(clips)
    names, cameras = tuple(name for name, _ in named), [camera for _, camera in named]
    _refuse_dropping(sample, names, ignored)
    if not names and (tag := next((tag for own in tags for tag in own), None)):
        raise DriveLeoError(f"the text has <{tag[1]}>, but no {tag[1]} is named; name it under {tag[1]}.")
    if 0 < len(images) < (most := max(sum(tag[1] == "image" for tag in own) for own in tags)):
        raise DriveLeoError(
            f"a turn has {most} image tags, but the sample names {len(images)}; name every image."
        )
    for key in _SIZE_KEYS:  # The pictures themselves say it.
        keys.take(key)
    if not images and isinstance(clips[0], dict):
        keys.left |= {k: v for k, v in clips[0].items() if v and k not in (*_FILE_KEYS, "type")}
    one_video = len(names) == 1 and not is_picture(names[0])
    given = cameras if names and all(cameras) else _for_each(keys, len(names), (str,), "cameras", "views")
    times = _for_each(keys, len(names), (int, float), "timestamps", "frame_times", "times")
    seconds = [unix_seconds(time) or time for time in times or ()]
    rate = _number(keys, "sample_fps", "fps") if len(names) > 1 else None
    return Media(
        names,
        not images,
        tuple(map(str, given)) if given else None,
        tuple(seconds) or None,
        rate and 1 / rate,
        _stretch(keys) if one_video else WHOLE,
    )
