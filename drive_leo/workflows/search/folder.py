"""A search's folder: the names of its files, and its record, which is upgraded here as it is read."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.predictions import as_text
from drive_leo.scenes import Scene, format_scene, iter_scenes, parse_scene
from drive_leo.storage.files import check_version, read_json, write_json, write_text
from drive_leo.workflows.search.checks import Checker
from drive_leo.workflows.search.events import Scores
from drive_leo.workflows.search.library import Library
from drive_leo.workflows.search.recordings import Camera, Clip, File, Recording

SEARCH_FORMAT_VERSION = 2

RECORD = "search.json"
EVENTS = "events.csv"
PAGE = "events.html"
EVENT_SCENES = "events.jsonl"
EVENT_PREDICTIONS = "events.predictions.csv"
MARKS = "events.reviewed.jsonl"
MOMENTS = "moments.jsonl"
SHORTLIST = "shortlist.jsonl"
LABELLED = "labelled.jsonl"
SCORES = "scores.csv"
STORE = "scores.sqlite"
CLIPS = "clips"
FRAMES = "frames"
FEATURES = "features"
INDEX = "index"
LIBRARY = f"{INDEX}/recordings.json"


@dataclass(frozen=True)
class Asked:
    """A question and its options, by which later runs keep its events. `like` is a picture in the folder."""

    question: str
    like: str | None = None
    checker: Checker | None = None
    every_moment: bool = False
    threshold: float | None = None
    gap: float | None = None
    cut: bool = False
    marks: tuple[Scene, ...] = ()
    category: str | None = None


@dataclass
class Contents:
    """`index` describes the index's model. `version_1` is a record of that version, with its `scores`."""

    library: Library = field(default_factory=lambda: Library((), Clip()))
    asked: list[Asked] = field(default_factory=list)
    index: dict[str, Any] | None = None
    version_1: dict[str, Any] | None = None
    scores: dict[str, Scores] = field(default_factory=dict)


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD)
    if not isinstance(record, dict) or "version" not in record:
        raise DriveLeoError(f"{folder / RECORD} is not the record of a search; give another folder.")
    check_version(record["version"], SEARCH_FORMAT_VERSION, folder / RECORD)
    return record


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    write_json(folder / RECORD, {"version": SEARCH_FORMAT_VERSION, **record})


def write_library(folder: Path, library: Library) -> None:
    write_text(folder / LIBRARY, json.dumps(library.stored(folder)))


def stored_question(asked: Asked, folder: Path) -> dict[str, Any]:
    return vars(asked) | {
        "checker": asked.checker and asked.checker._asdict(),
        "marks": [json.loads(format_scene(scene, str(folder))) for scene in asked.marks],
    }


@contextmanager
def _undamaged(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise DriveLeoError(f"The record in {folder} is damaged ({reason}); give another folder.") from None


def read_contents(folder: Path, *, for_reading: bool = True) -> Contents:
    """A search that goes on finds its moments anew, and so can do without what is only `for_reading`."""

    def question(one: dict[str, Any]) -> Asked:
        checker = one["checker"] and Checker(one["checker"]["description"], Clip(*one["checker"]["clip"]))
        marks = tuple(
            parse_scene(json.dumps(each), str(folder), str(folder / RECORD)) for each in one["marks"]
        )
        fields: dict[str, Any] = one | {"checker": checker, "marks": marks}
        return Asked(**fields)

    record = read_record(folder)
    with _undamaged(folder):
        if record["version"] == 1:
            return _from_version_1(folder, record, for_reading)
        contents = Contents(asked=list(map(question, record.get("asked", ()))), index=record.get("index"))
        if for_reading or (folder / LIBRARY).exists():
            contents.library = Library.from_stored(read_json(folder / LIBRARY), folder)
        return contents


def earlier_contents(folder: Path) -> Contents:
    """What a search into the folder goes on from."""
    if (folder / RECORD).exists():
        return read_contents(folder, for_reading=False)
    if taken := [name for name in (STORE, LIBRARY) if (folder / name).exists()]:
        raise DriveLeoError(f"{folder} holds {taken[0]}, which no search wrote; give another --out.")
    return Contents()


def _from_version_1(folder: Path, record: dict[str, Any], for_reading: bool) -> Contents:
    """It had no index. It saved each moment's frames, which serve as a recording's images."""
    if not record.get("complete"):
        return Contents(version_1=record)
    cutting = record["cutting"]
    clip, cut = (
        Clip(cutting["frames"], cutting["rate"], cutting["max_side"]),
        bool(videos_of_version_1(folder)),
    )
    asked = [
        Asked(
            one["question"], None, Checker(record["model"], clip), True, one["threshold"], record["gap"], cut
        )
        for one in record["questions"]
    ]
    if not for_reading:
        return Contents(Library((), clip), asked, None, record)
    by_name = groupby(iter_scenes(folder / MOMENTS), lambda scene: scene.id.rpartition("@")[0])
    recordings = [_saved(name, list(scenes), cutting["every"]) for name, scenes in by_name]
    library = Library(recordings, clip._replace(max_side=None))
    places = {
        (as_text(one.name), time): moment
        for one in library.recordings
        for moment, time in zip(one.moments, one.times, strict=True)
    }
    scores = {as_text(one.question): np.full(len(library), np.nan) for one in asked}
    for row in _rows(folder / SCORES):
        scores[row["question"]][places[row["recording"], float(row["time"])]] = float(row["score"])
    return Contents(
        library, asked, None, record, {one.question: scores[as_text(one.question)] for one in asked}
    )


def _saved(name: str, scenes: list[Scene], every: float) -> Recording:
    images: dict[str, dict[float, File]] = defaultdict(dict)
    for frame in (frame for scene in scenes for frame in scene.frames):
        images[frame.camera][frame.time] = File(frame.path, "")
    cameras = tuple(
        Camera(camera, tuple(own[time] for time in sorted(own)), tuple(sorted(own)))
        for camera, own in images.items()
    )
    times, played = tuple(scene.frames[-1].time for scene in scenes), scenes[0].recording
    video = played.path if played else None
    return Recording(name, scenes[0].drive or name, cameras, times, every, times[-1], video)


def _rows(path: Path) -> Iterator[dict[str, str]]:
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            yield from csv.DictReader(file)


def videos_of_version_1(folder: Path) -> list[dict[str, str]]:
    return [row for row in _rows(folder / EVENTS) if row.get("video") and (folder / row["video"]).is_file()]
