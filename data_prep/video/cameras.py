"""Telling a recording's camera from its folder or name, and joining the cameras of one stretch of road."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.progress import counted, notify
from drive_leo.scenes import FRONT_CAMERA

from ..common.paths import folded, some_of
from .footage import Footage

ALL = "all"
_SIDES = r"(?:front|rear|back)(?:[-_ ](?:left|right))?|(?:left|right)(?:_repeater|_pillar)?"
_WORDS = rf"{_SIDES}|interior|inside|cabin"
_FILLER = re.compile(r"(?:cam(?:era)?|view|[\W\d_])*")
# Dashcams end a name that holds the date with the camera's initial, some after one for the mode, or
# before one for the quality.
_INITIAL = re.compile(r"(?<=[\d_-])[nepm]?([frbi])[hl]?$")
_BY_INITIAL = {"f": FRONT_CAMERA, "r": "rear", "b": "rear", "i": "interior"}
_STARTED_AT = re.compile(r"(?:\d\d){1,2}[-_]?\d\d[-_]?\d\d[-_ t]?\d\d[-_]?\d\d[-_]?\d\d")
_STREAM = re.compile(r"stream\d+")


def chosen_cameras(option: str) -> dict[str, str]:
    """`front=cam0,rear` as each word to look for, with the camera's name. It is empty for `all`."""
    pairs = [[folded(word.strip()) for word in part.split("=")] for part in option.split(",")]
    chosen = {pair[-1]: pair[0] for pair in pairs}
    if not all(len(pair) <= 2 and all(pair) for pair in pairs) or len(set(chosen.values())) < len(pairs):
        raise DriveLeoError(f"--cameras is {option!r}; give all, or names such as front,rear or rear=cam2.")
    return {} if chosen == {ALL: ALL} else chosen


@dataclass(frozen=True)
class _Marked:
    """`word` marks the camera, and `stretch` is what the other cameras' recordings have in common with it.

    `plain` means that the word can be nothing else, as in Rear/ and unlike in "rear-end crash".
    """

    footage: Footage
    word: str | None
    stretch: str
    plain: bool = True


def _whole(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z\d])(?:{words})(?=(?:cam(?:era)?|view)?(?![a-z\d]))")


def camera_word(name: str) -> str:
    """The usual word for a camera that a name holds, or nothing."""
    return next(iter(_whole(_WORDS).findall(folded(name))), "")


def _undated_initials(folder: str, stem: str, word: str | None) -> list[str]:
    """As in R/ and FILE0001R. A name may end so by chance, so beside a camera's word only its own counts."""
    found = filter(None, map(_INITIAL.search, (stem, f"_{folder}")))
    return [one[1] for one in found if (word.startswith(one[1]) if word else one[1] in "fr")]


def _marked(footage: Footage, source: str, own_words: Sequence[str]) -> _Marked:
    name = PurePosixPath(folded(f"{source}/{footage.name}"))
    parts = ["", *name.parts, ""] if footage.images else ["", *name.parent.parts, name.stem]
    found: list[tuple[bool, bool, int, str]] = []
    for place, part in enumerate(parts):
        if own_words and (own := _whole("|".join(map(re.escape, own_words))).search(part)):
            found.append((True, True, place, own[0]))
        for usual in _whole(_WORDS).findall(part):
            found.append((False, bool(_FILLER.fullmatch(part.replace(usual, ""))), place, usual))
    _, plain, _, word = max(found) if found else (False, False, 0, None)
    parts = [_whole(re.escape(word)).sub("", part) for part in parts] if word else parts
    if (started := _STARTED_AT.search(parts[-1])) and (initial := _INITIAL.search(parts[-1])):
        word, plain = word if plain else _BY_INITIAL[initial[1]], True
        # What else differs is a running number, or the initial again on the folder.
        parts[-2:] = re.sub(rf"(?<![a-z]){initial[1]}$", "", parts[-2]), started[0]
    elif initials := _undated_initials(parts[-2], parts[-1], word):
        word, plain = word or _BY_INITIAL[initials[0]], plain and bool(word)
        parts[-2:] = _INITIAL.sub("", f"_{parts[-2]}")[1:], _INITIAL.sub("", parts[-1])
    return _Marked(footage, word, "/".join(parts), plain)


def _believed(marked: Sequence[_Marked], chosen: dict[str, str]) -> Iterator[_Marked]:
    """Without a front camera beside it, a folder called left is as likely to hold left turns."""
    paired = {one.stretch for one in marked if one.word == FRONT_CAMERA}
    for one in marked:
        sure = one.stretch in paired or (one.plain and (paired or one.word in ("rear", *chosen)))
        yield one if sure and one.word else _Marked(one.footage, None, one.footage.name)


def _with_streams(marked: Sequence[_Marked], chosen: dict[str, str]) -> Iterator[_Marked]:
    for one in marked:
        try:
            count = 1 if one.footage.images else video.probe(one.footage.path).streams
        except DriveLeoError:
            count = 1  # It is reported when its turn comes.
        yield replace(one, word="stream1") if "stream1" in chosen else one
        for stream in range(1, count):
            yield _Marked(replace(one.footage, stream=stream), f"stream{stream + 1}", one.stretch)


def _fit_together(group: Sequence[Footage]) -> bool:
    """Images are timed by their places, so one that a camera lacks would shift all of its later ones."""
    return len({one.camera for one in group}) == len(group) and len({len(one.images) for one in group}) == 1


def with_cameras(footage: Sequence[Footage], source: str, option: str | None) -> list[Footage]:
    """Name each recording's camera. With `option`, keep the cameras that it lists and join them."""
    chosen = chosen_cameras(option) if option else {}
    own_words = [word for word in chosen if not re.fullmatch(_WORDS, word) and not _STREAM.fullmatch(word)]
    marked = list(_believed([_marked(one, source, own_words) for one in footage], chosen))
    stretches: dict[str, list[Footage]] = {}
    words: set[str] = set()
    unchosen: list[str] = []
    for one in _with_streams(marked, chosen) if option else marked:
        words.add(word := one.word or FRONT_CAMERA)
        if not chosen or word in chosen:
            stretches.setdefault(one.stretch, []).append(replace(one.footage, camera=chosen.get(word, word)))
        elif not one.footage.stream:
            unchosen.append(one.footage.name)
    if absent := [word for word in chosen if word not in words]:
        raise DriveLeoError(
            f"--cameras names {absent[0]!r}, but {source} has only {', '.join(sorted(words))}; "
            "give those, or a word that the camera's folders or files have in their names."
        )
    taken = {one.name for group in stretches.values() for one in group}
    if passed := [name for name in unchosen if name not in taken]:
        notify(f"Passed over {counted(len(passed), 'recording')} of other cameras: {some_of(passed)}.")
    if option:
        return _joined(list(stretches.values()), list(chosen.values()) or [FRONT_CAMERA])
    if joinable := [group for group in stretches.values() if len({one.camera for one in group}) > 1]:
        notify(
            f"{' and '.join(one.name for one in joinable[0][:2])} look like cameras of one car; they are "
            "cut apart, and `--cameras all` joins such recordings into one scene."
        )
    return [one for group in stretches.values() for one in group]


def _joined(groups: Sequence[list[Footage]], order: list[str]) -> list[Footage]:
    joined: list[Footage] = []
    for group in groups:
        first, *others = sorted(group, key=lambda one: (*order, one.camera).index(one.camera))
        joined += [replace(first, others=tuple(others))] if _fit_together(group) else [first, *others]
    cameras = {one.camera for group in groups for one in group}
    if fewer := [one.name for one in joined if len(one.cameras) < len(cameras)]:
        notify(
            f"{counted(len(fewer), 'recording')} will lack a camera, for want of one with the same name or "
            f"start, and as many images: {some_of(fewer)}."
        )
    return joined
