"""Naming recordings' cameras, choosing among them, and joining those of one stretch of road."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.progress import counted, notify
from drive_leo.scenes import FRONT_CAMERA

from ..common.camera_names import VIEW_WORDS, place_cameras
from ..common.clocks import Instant
from ..common.paths import folded, some_of
from .footage import Footage

ALL = "all"
_STREAM = re.compile(r"stream\d+")


def chosen_cameras(option: str) -> dict[str, str]:
    """`front=cam0,rear` as each word to look for, with the camera's name. It is empty for `all`."""
    pairs = [[folded(word.strip()) for word in part.split("=")] for part in option.split(",")]
    chosen = {pair[-1]: pair[0] for pair in pairs}
    if not all(len(pair) <= 2 and all(pair) for pair in pairs) or len(set(chosen.values())) < len(pairs):
        raise DriveLeoError(f"--cameras is {option!r}; give all, or names such as front,rear or rear=cam2.")
    return {} if chosen == {ALL: ALL} else chosen


def _side_by_side(footage: Sequence[Footage], source: str, chosen: dict[str, str]) -> Iterator[list[Footage]]:
    """The recordings of each stretch, with their cameras' words and the drive that they share."""
    own_words = [
        word for word in chosen if not re.fullmatch(VIEW_WORDS, word) and not _STREAM.fullmatch(word)
    ]
    names = [f"{source}/{one.name + '/' if one.images else os.path.splitext(one.name)[0]}" for one in footage]
    stretches: dict[str, list[Footage]] = {}
    folders: dict[str, str] = {}
    placed = zip(footage, place_cameras(names, own_words, chosen), strict=True)
    for one, place in sorted(placed, key=lambda pair: pair[1].camera not in (None, FRONT_CAMERA)):
        # A folder of images is a recording itself, so its drive is the folder above.
        above = place.folder.rpartition("/")[0] if one.images else place.folder
        folder = folders.setdefault(above, os.path.dirname(one.name) or ".")
        start = one.start or (Instant(place.start, False) if place.start else None)
        group = stretches.setdefault(place.stretch, [])
        drive = group[0].name if group else one.name
        group.append(
            replace(one, camera=place.camera or FRONT_CAMERA, start=start, drive=drive, folder=folder)
        )
    return iter(stretches.values())


def _with_streams(group: Sequence[Footage], chosen: dict[str, str]) -> Iterator[Footage]:
    for one in group:
        try:
            count = 1 if one.images else video.probe(one.path).streams
        except DriveLeoError:
            count = 1  # It is reported when its turn comes.
        yield replace(one, camera="stream1") if "stream1" in chosen else one
        yield from (replace(one, stream=stream, camera=f"stream{stream + 1}") for stream in range(1, count))


def with_cameras(footage: Sequence[Footage], source: str, option: str | None) -> list[Footage]:
    """Name each recording's camera. With `option`, keep the cameras that it lists and join them."""
    chosen = chosen_cameras(option) if option else {}
    groups = list(_side_by_side(footage, source, chosen))
    if not option:
        if joinable := [group for group in groups if len({one.camera for one in group}) > 1]:
            notify(
                f"{' and '.join(one.name for one in joinable[0][:2])} look like cameras of one car; they are "
                "cut apart, and `--cameras all` joins such recordings into one scene."
            )
        return [one for group in groups for one in group]
    groups = [list(_with_streams(group, chosen)) for group in groups]
    words = {one.camera for group in groups for one in group}
    if absent := [word for word in chosen if word not in words]:
        raise DriveLeoError(
            f"--cameras names {absent[0]!r}, but {source} has only {', '.join(sorted(words))}; give those, "
            "as in front=a,rear=c, or a word that the camera's folders or files have in their names."
        )
    if chosen:
        groups = [
            [replace(one, camera=chosen[one.camera]) for one in g if one.camera in chosen] for g in groups
        ]
    taken = {one.name for group in groups for one in group}
    if passed := [one.name for one in footage if one.name not in taken]:
        notify(f"Passed over {counted(len(passed), 'recording')} of other cameras: {some_of(passed)}.")
    order = list(chosen.values()) or [FRONT_CAMERA]
    joined = [one for group in groups for layer in _layers(group, order) for one in _joined(layer)]
    cameras = {one.camera for group in groups for one in group}
    if fewer := [one.name for one in joined if len(one.cameras) < len(cameras)]:
        notify(
            f"{counted(len(fewer), 'recording')} will lack a camera, for want of one with the same name or "
            f"start, and as many images: {some_of(fewer)}."
        )
    return joined


def _layers(group: Sequence[Footage], order: list[str]) -> list[list[Footage]]:
    """Each with one recording of a camera. Some dashcams keep a second, smaller copy of each."""
    layers: list[list[Footage]] = []
    for one in sorted(group, key=lambda one: (*order, one.camera).index(one.camera)):
        free = (layer for layer in layers if all(other.camera != one.camera for other in layer))
        if (layer := next(free, None)) is None:
            layers.append([one])
        else:
            layer.append(one)
    return layers


def _lag(one: Footage, first: Footage) -> float | None:
    return one.start.seconds - first.start.seconds if one.start and first.start else None


def _matched(layer: list[Footage]) -> list[Footage] | None:
    """Folders of images, each with just those of the moments that all of them have.

    Cameras fire a little apart, so the nearest image is taken, and not the last one before.
    """
    clocks = [
        np.add(one.stamps or np.arange(len(one.images)) * one.step, _lag(one, layer[0]) or 0) for one in layer
    ]
    nearest = [np.searchsorted((clock[1:] + clock[:-1]) / 2, clocks[0]) for clock in clocks]
    reach = 0.6 * max(one.step for one in layer)
    kept = np.all([abs(c[at] - clocks[0]) <= reach for c, at in zip(clocks, nearest, strict=True)], axis=0)
    stamps = tuple(clocks[0][kept].tolist())
    matched = [
        replace(one, images=tuple(one.images[place] for place in places[kept]), stamps=stamps)
        for one, places in zip(layer, nearest, strict=True)
    ]
    return matched if stamps else None


def _joined(layer: list[Footage]) -> list[Footage]:
    """On the first one's clock, or left apart if their images can't be matched in time."""
    first, *others = layer
    if not others or not any(one.images for one in layer):
        return [replace(first, others=tuple(replace(one, offset=_lag(one, first) or 0.0) for one in others))]
    for one in others:
        # Images with no clock are timed by their places, so one that a camera lacks would shift the rest.
        if not (one.images and first.images) or (
            _lag(one, first) is None and abs(one.last - first.last) > one.step / 2
        ):
            return layer
    matched = _matched(layer) if any(one.stamps for one in layer) else layer
    return [replace(matched[0], others=tuple(matched[1:]))] if matched else layer
