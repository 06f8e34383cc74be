"""Telling from files' paths which camera took each, and which were taken side by side in one car."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from drive_leo.scenes import FRONT_CAMERA

from .clocks import DATED_NAME, named_time
from .paths import folded

_SIDE = "front|rear|back|left|right"
_LENS = "center|centre|middle|side|cross|ring|stereo|wide|tele|narrow|main|fisheye|repeater|pillar"
VIEW_WORDS = (
    rf"(?:(?:{_LENS})[-_ ]){{0,2}}(?:{_SIDE})(?:[-_ ]?(?:left|right|{_LENS})){{0,2}}"
    "|interior|inside|cabin|driver"
)
NUMBERED_WORDS = r"(?:cam(?:era)?|ch(?:annel)?)[-_ ]?[flrb]?\d\d?"
_NUMBERED_FOLDER = re.compile(r"image_\d\d?")  # KITTI's
_FILLER = re.compile(r"(?:cam(?:era)?|view|fov|rgb|images?|[\W\d_])*")
_COMMA_FILES = {"fcamera": FRONT_CAMERA, "ecamera": "wide", "dcamera": "driver", "qcamera": "preview"}
_NOT_THE_ROAD = ("rear", "interior", "cabin")
# Dashcams end a name with the camera's initial, some after one for the mode, or before one for the quality.
_INITIAL = re.compile(r"(?<=[\d_-])[nepm]?[frbi][hl]?$|(?<=\d{3})_?[a-d]$")
_AFTER_DATE = re.compile(
    r"(?<![a-z])[a-z]{1,2}$|(?<![a-z])[nepm][frbi][hl]$|(?<=[-_])\d\d?$|(?<=^_)\d\d(?=_\d{3}$)"
)
# Others put it before the number, or in a folder's name: MOVA0001, REC_F_20240105_120000, DCIMB/.
_LEADING = re.compile(
    r"^((?:mov(?!i)|dcim|video|vid|rec)[-_]?|[nepm]?(?=.[-_]?\d{6}))"
    r"([a-dfri])(?=[-_]?\d{4}|$)"
)
_OF_THE_CAMERA = re.compile(r"(?<![a-z\d])(?:camera|\d+fov)(?![a-z\d])")
_LAG_SECONDS = 3  # A dashcam may open its cameras' files this far apart.
UNMARKED = "main"


@dataclass(frozen=True)
class Placed:
    """`camera` is None where nothing tells of several. The cameras of one car at one time share a `stretch`.

    `start` is the time in the name, and `folder` the folder without the camera.
    """

    camera: str | None
    stretch: str
    start: float | None
    folder: str


@dataclass(frozen=True)
class _Marked:
    """`word` is a camera's name, or else an `initial`, which is read beside its partners'.

    `plain` means that it can be nothing else, as in Rear/ and unlike in "rear-end crash".
    """

    word: str | None
    parts: tuple[str, ...]
    plain: bool
    initial: bool = False
    start: float | None = None


def _whole(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z\d])(?:{words})(?=(?:cam(?:era)?|view)?(?![a-z\d]))")


_VIEW, _NUMBER = _whole(VIEW_WORDS), _whole(NUMBERED_WORDS)


def camera_word(name: str) -> str:
    """The word for a camera that a name holds, or nothing."""
    found = _VIEW.search(folded(name)) or _NUMBER.search(folded(name))
    return found[0] if found else ""


def are_cameras(words: Collection[str]) -> bool:
    """Whether words from `camera_word` name several cameras, as left and right alone need not."""
    return len(words) > 1 and (any(FRONT_CAMERA in word for word in words) or all(map(_NUMBER.match, words)))


def is_camera(name: str) -> bool:
    """Whether a column's or a key's name is a camera's and no more, as `CAM_FRONT` is."""
    word = camera_word(name)
    return bool(word and _FILLER.fullmatch(re.sub("path|img|photo", "", folded(name).replace(word, ""))))


def _words(parts: Sequence[str], own_words: Sequence[str]) -> Iterator[tuple[bool, bool, bool, int, str]]:
    """Each word that may name the camera, after what ranks it: the user's own, plain, a view, the last."""
    for place, part in enumerate(parts):
        if own_words and (own := _whole("|".join(map(re.escape, own_words))).search(part)):
            yield True, True, True, place, own[0]
        for view in _VIEW.findall(part):
            ends_it = view in _NOT_THE_ROAD and part.endswith((f"_{view}", f"-{view}"))
            yield False, ends_it or bool(_FILLER.fullmatch(part.replace(view, ""))), True, place, view
        folder = _NUMBERED_FOLDER.fullmatch(part) if place < len(parts) - 1 else None
        for number in [part] if folder else _NUMBER.findall(part):
            yield False, True, False, place, number


def _marked(name: str, own_words: Sequence[str]) -> _Marked:
    parts = ["", *folded(name).split("/")]
    own, plain, _, place, word = max(_words(parts, own_words), default=(False, False, False, 0, ""))
    if parts[-1] in _COMMA_FILES:
        return _Marked(word if own else _COMMA_FILES[parts[-1]], (*parts[:-1], ""), True)
    if word:
        parts = [_OF_THE_CAMERA.sub("", _whole(re.escape(word)).sub("", part)) for part in parts]
        parts[place] = (
            "" if _FILLER.fullmatch(parts[place]) and not _has_count(parts[place]) else parts[place]
        )
    *folders, folder, stem = parts
    leading = None if word else _LEADING.match(stem) or _LEADING.match(folder)
    if leading:
        folder, stem = (_LEADING.sub(r"\1", part) for part in (folder, stem))
    if (dated := DATED_NAME.search(stem)) and (start := named_time(dated)):
        # After the date, what else differs is a running number.
        before, after = stem[: dated.start()].strip("-_ "), _AFTER_DATE.search(stem[dated.end() :])
        initial = after[0] if after else leading[2] if leading else ""
        folder = re.sub(r"(?<![a-z])[a-z]$", "", folder) if initial else folder
        rest = (*folders, folder, before)
        if initial and not (plain and (own or not _NUMBER.match(word))):
            return _Marked(initial, rest, True, True, start)
        return _Marked(word or None, rest, plain, False, start)
    # A name may end so by chance, so beside a camera's word only its own initial counts.
    endings = [found[0].strip("_") for text in (stem, f"_{folder}") if (found := _INITIAL.search(text))]
    allowed = word[:1] or ("abcdfr" if re.search(r"\d{3}_?[a-d]$", stem) else "fr")
    if not leading and (initials := [ending for ending in endings if _letter(ending, ()) in allowed]):
        rest = (*folders, _INITIAL.sub("", f"_{folder}")[1:], _INITIAL.sub("", stem))
        return _Marked(word or initials[0], rest, plain, not word)
    if leading:
        return _Marked(leading[2], (*folders, folder, stem), False, True)
    return _Marked(word or None, tuple(parts), plain)


def _has_count(rest: str) -> bool:
    """Whether a number is left that is not the camera's own, as it is in cam1."""
    return any(map(str.isdigit, re.sub(NUMBERED_WORDS, "", rest)))


def _letter(initial: str, beside: Collection[str]) -> str:
    """FL is the front at low quality, unless FR or RR is there too."""
    quality = "h" if {"fr", "rr"} & {*beside} else "hl"
    found = re.fullmatch(rf"[nepm]?([frbi])[{quality}]?|[nepm]?([a-z])", initial)
    return found[1] or found[2] if found else f"ch{initial}" if initial.isdigit() else initial


def _names(group: Sequence[_Marked]) -> list[str | None]:
    """A, B and C keep their letters: B is the cabin on some dashcams, and the rear on others."""
    initials = {one.word for one in group if one.word and one.initial}
    letters = {_letter(initial, initials) for initial in initials}
    meant = {"f": FRONT_CAMERA, "i": "interior"}
    if {"l", "r"} <= letters:
        meant |= {"l": "left", "r": "right", "b": "rear"}
    elif not {"r", "b"} <= letters:
        meant |= {"r": "rear"} | ({"b": "rear"} if "f" in letters and "a" not in letters else {})
    words = (_letter(one.word, initials) if one.word and one.initial else one.word for one in group)
    return [
        word and meant.get(word, word) if one.initial else word
        for one, word in zip(group, words, strict=True)
    ]


def _joined(parts: Sequence[str]) -> str:
    return "/".join(filter(None, (re.sub(r"[-_ ]+", "_", part).strip("_") for part in parts)))


def _stretches(marked: Sequence[_Marked]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    opened: dict[str, float] = {}
    for place, one in sorted(enumerate(marked), key=lambda entry: entry[1].start or 0):
        stretch = _joined(one.parts)
        if one.start:
            if one.start - opened.get(stretch, 0) > _LAG_SECONDS:
                opened[stretch] = one.start
            stretch += f"@{opened[stretch]:.0f}"
        groups.setdefault(stretch, []).append(place)
    return groups


def _are_partners(group: Sequence[_Marked], names: Sequence[str | None]) -> bool:
    """Without a front camera beside it, "turn left" is no camera."""
    words = {name for name in names if name}
    if len(words) < 2:
        return None in names and not words.isdisjoint((*_NOT_THE_ROAD, "back"))
    return are_cameras(words) or all(one.plain or one.initial for one in group if one.word)


def place_cameras(
    names: Sequence[str], own_words: Sequence[str] = (), chosen: Collection[str] = ()
) -> list[Placed]:
    """`names` are paths with no suffix, and a folder's ends in a slash.

    `own_words` are the user's for cameras, and `chosen` all of the cameras that the user expects.
    """
    marked = [_marked(name, own_words) for name in names]
    placed = [
        Placed(None, f"{place}:{name}", one.start, _joined(folded(name).split("/")[:-1]))
        for place, (name, one) in enumerate(zip(names, marked, strict=True))
    ]

    def believe(place: int, camera: str, stretch: str) -> None:
        folder = _joined(marked[place].parts[:-1])
        placed[place] = replace(placed[place], camera=camera, stretch=stretch, folder=folder)

    seen: dict[str | None, str] = {}
    alone: list[tuple[int, str, str]] = []
    for stretch, places in _stretches(marked).items():
        group = [marked[place] for place in places]
        partners = _are_partners(group, cameras := _names(group))
        for place, one, camera in zip(places, group, cameras, strict=True):
            if partners:
                seen[one.word] = camera or UNMARKED
                believe(place, seen[one.word], stretch)
            elif camera:
                alone.append((place, camera, stretch))
    has_front = any(one.word == FRONT_CAMERA for one in marked) or FRONT_CAMERA in seen.values()
    for place, camera, stretch in alone:
        one = marked[place]
        known = (
            camera in (*_NOT_THE_ROAD, *chosen, "b", "c") or names[place].rpartition("/")[2] in _COMMA_FILES
        )
        if (
            one.word in seen
            or camera == FRONT_CAMERA
            or (one.plain and (known or (has_front and not one.initial)))
        ):
            believe(place, seen.get(one.word, camera), stretch)
    return placed


def place_files(paths: Sequence[str]) -> list[Placed]:
    """`place_cameras` for whole paths. What lies above the folder that holds them all names no camera."""
    above = os.path.commonprefix(paths).rpartition("/")[0].rpartition("/")[0]  # noqa: RUF071
    return place_cameras([os.path.splitext(path[len(above) :])[0] for path in paths])


def picture_cameras(paths: Sequence[str]) -> list[str] | None:
    """Each picture's camera, if their names or folders tell of several."""
    marked = [_marked("/".join(path.rpartition(".")[0].split("/")[-3:]), ()) for path in paths]
    words = [one.word for one in marked if one.word and not one.initial]
    several = are_cameras(set(words)) or (len(set(words)) > 1 and all(one.plain for one in marked))
    return words if several and len(words) == len(paths) else None
