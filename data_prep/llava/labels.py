"""What a conversation's text says of its pictures: where each stands, which camera took it, and when."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from drive_leo.scenes import FRONT_CAMERA

from ..common.camera_names import NUMBERED_WORDS, UNMARKED, VIEW_WORDS

# <image>, <image_01>, <|image_1|> and Qwen's own. The first Qwen-VL's holds the path.
PLACEHOLDER = re.compile(
    r"(?:<\|vision_start\|>)?"
    r"(?:<\|?(image|video)(?:[_ -]?\d+|_pad|_placeholder)?\|?>|<img>([^<>]+)</img>)(?:<\|vision_end\|>)? ?\n?"
)
_OTHER_VIEWS = (
    r"bev|bird['’]?s?[-_ ]?eye|top[-_ ]?down|overhead|rgb|depth|lidar|radar|thermal|segmentation|map"
)
_NAME = rf"(?P<cam>cam_)?(?P<camera>{VIEW_WORDS}|{NUMBERED_WORDS}|{_OTHER_VIEWS})"
_NOUN = (
    r"[-_ ](?:facing[-_ ])?(?:cam(?:era)?|view)s?|[-_ ](?:image|picture|photo|frame|map)s?(?![-_ :#]{0,2}\d)"
)
_CAMERA = rf"(?:(?:cam(?:era)?|view)(?:[- :]{{1,2}}))?{_NAME}(?P<noun>(?:{_NOUN}){{0,2}})"
_PLACE = r"(?P<place>(?:frame|image|picture|img)[-_ :#]{0,2}\d+)"
_NUMBER = r"\d+(?:\.\d+)?"
_TIME = (
    rf"(?:t(?:ime)? ?[=:]? ?(?P<after_t>(?:[-+−] ?)?{_NUMBER}) ?(?:s|secs?|seconds?)?"
    rf"|(?P<seconds>[-+−]?{_NUMBER}) ?(?:s|secs?|seconds?)(?P<ago> ago| earlier| before)?"
    r"|(?P<now>t|now|current(?: frame| image| view)?))"
)
_MARKS = r"[\s:：,()<>\[\]*#|=–-]"
_LAST_TOKEN = re.compile(
    rf"(?P<opening>[<\[(*#]*)(?<![a-z\d.'’])(?:{_PLACE}|{_CAMERA}|{_TIME})(?:{_MARKS}|\bat\b|\bfrom\b)*$",
    re.IGNORECASE,
)
_FIRST_CAMERA = re.compile(rf"[ :=(\[<-]*{_CAMERA}[)\]>]?[,;.]?[ \t]*(?:\n|$|(?<=[)\]>,;.] ))", re.IGNORECASE)
_MENTION = re.compile(rf"(?<![a-z\d]){_NAME}(?P<noun>(?:{_NOUN})?)(?![a-z\d])", re.IGNORECASE)
_NUMBER_WORDS = ("two", "three", "four", "five", "six", "seven", "eight")
_COUNTED = re.compile(
    rf"\b(\d|{'|'.join(_NUMBER_WORDS)})[- ](?:(?:surround|different|multi|surrounding|camera)[- ])*"
    r"(?:cameras?|views?)\b",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"[^.?!\n]+\??")
_LONGEST_LABEL, _MOST_TOKENS = 80, 4


class _Label(NamedTuple):
    """`start` is where it begins, in the text that leads up to its picture."""

    start: int
    camera: str | None = None
    seconds: float | None = None


class Labelled(NamedTuple):
    """The `text` lacks the placeholders, and the labels that `cameras` and `seconds` stand for."""

    text: str
    cameras: list[str] | None = None
    seconds: list[float] | None = None


def _camera(found: re.Match[str]) -> str:
    """CAM_FRONT stays as it is, since questions refer to it so."""
    name = re.sub(r"[-_ ]+", "_", re.sub("['’]", "", found["camera"]))
    return f"CAM_{name.upper()}" if found["cam"] else name.lower()


def _seconds(found: re.Match[str]) -> float:
    number = float(re.sub(" ", "", found["after_t"] or found["seconds"] or "0").replace("−", "-"))
    return -abs(number) if found["ago"] else number


@lru_cache(maxsize=1024)
def _label(before: str) -> _Label:
    """The words at the end of a text that do nothing but name the picture after it."""
    label = read = _Label(len(before))
    for _ in range(_MOST_TOKENS):
        found = _LAST_TOKEN.search(before, max(0, read.start - _LONGEST_LABEL), read.start)
        if not found or (found["camera"] and read.camera):
            break
        if found["camera"]:
            read = read._replace(camera=_camera(found))
        elif not found["place"] and read.seconds is None:
            read = read._replace(seconds=_seconds(found))
        read = read._replace(start=found.start())
        alone = before[: read.start].rstrip(" \t-")[-1:] in "\n.:;,!?>"
        if (
            alone
            or (found["place"] and ":" in found[0])
            or found["cam"]
            or found["opening"][:1] in ("<", "[")
        ):
            label = read
    return label


def _carried(values: Sequence[Any], first: Any) -> list[Any]:
    """A label holds for the pictures that follow it, as a camera's does for all of its frames."""
    return list(accumulate([first, *values], lambda last, own: last if own is None else own))[1:]


def read_labels(text: str) -> Labelled:
    if not (tags := list(PLACEHOLDER.finditer(text))):
        return Labelled(text)
    *pieces, rest = between_placeholders(text)
    labels = list(map(_label, pieces))
    heads = [_FIRST_CAMERA.match(piece) for piece in (*pieces[1:], rest)]
    if len(tags) > 1 and not labels[0].camera and all(heads):
        kept = (head.string[head.end() :] for head in heads if head)
        return Labelled((pieces[0] + "".join(kept)).strip(), [_camera(head) for head in heads if head])
    cameras = (
        _carried([one.camera for one in labels], UNMARKED) if any(one.camera for one in labels) else None
    )
    seconds = _carried([one.seconds for one in labels], None)
    timed = None not in seconds and len(set(zip(cameras or seconds, seconds, strict=True))) == len(tags) > 1
    # A model is told no camera's name where there is only one, so that label stays in the question.
    told = len(set(cameras or ())) > 1 or (cameras or [""])[0].lower().removeprefix("cam_") == FRONT_CAMERA
    kept = (
        piece if (one.camera and not told) or (one.seconds and not timed) else piece[: one.start]
        for piece, one in zip(pieces, labels, strict=True)
    )
    words = "".join(piece for piece in kept if piece.strip(" ,;|-\n"))
    return Labelled(
        (words + rest).strip() if words else rest.lstrip(",;. \n").strip(),
        cameras,
        seconds if timed else None,
    )


def between_placeholders(text: str) -> list[str]:
    return PLACEHOLDER.split(text)[:: PLACEHOLDER.groups + 1]


def described_cameras(text: str, count: int) -> list[str] | None:
    """The cameras of `count` pictures, where sentences name one beside each, list them, or count them."""
    pieces = between_placeholders(text)
    named = [[_camera(m) for m in _MENTION.finditer(piece) if m["noun"] or m["cam"]] for piece in pieces]
    for beside, place in ((named[:-1], -1), (named[1:], 0)):
        if len(beside) == count and all(beside) and len({own[place] for own in beside}) > 1:
            return [own[place] for own in beside]
    statements = [one for one in _SENTENCE.findall(" ".join(pieces)) if not one.endswith("?")]
    for statement in (one for one in statements if re.search(r"\bcam|\bviews?\b", one, re.IGNORECASE)):
        if len(listed := list(dict.fromkeys(map(_camera, _MENTION.finditer(statement))))) == count:
            return listed
    for found in filter(None, map(_COUNTED.search, statements)):
        if count == (int(found[1]) if found[1].isdigit() else _NUMBER_WORDS.index(found[1].lower()) + 2):
            return [f"camera{number}" for number in range(1, count + 1)]
    return None
