"""Marks: a person's yeses and noes in a scene file, and the moments that they are about."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import read_image
from drive_leo.media.preview import cover_frame
from drive_leo.scenes import Question, Scene
from drive_leo.storage.digests import content_digest
from drive_leo.workflows.search.library import Library
from drive_leo.workflows.search.phrases import as_question
from drive_leo.workflows.search.recordings import image_key

_VERDICT = re.compile(r"\W*(?:(yes)|no)\b", re.IGNORECASE)
_SAME_LEVELS = 8  # Of 255: the most that a copy, scaled or saved again, differs by in a 16th of its side.


class Mark(NamedTuple):
    """`moment` is None for footage that is not in the search, and then its `picture` is learnt from.

    `places` are the moments that the person was played.
    """

    moment: int | None
    right: bool
    picture: str
    question: Question
    places: range = range(0)


def verdicts(scenes: Iterable[Scene]) -> Iterator[Scene]:
    """A scene for each yes or no that a person gave or accepted."""
    for scene in scenes:
        for question in scene.questions if scene.frames else ():
            unreviewed = question.context or (question.source == "model" and question.teacher)
            if (
                question.answers
                and not (unreviewed or question.parent)
                and _VERDICT.match(question.answers[0])
            ):
                yield replace(scene, questions=(question,))


def is_about(verdict: Scene, question: str) -> bool:
    return as_question(verdict.questions[0].question).casefold() == as_question(question).casefold()


class Placing:
    """Finds a marked scene's moment by its id, but believes that only if the picture is the same."""

    def __init__(self, library: Library) -> None:
        self._library, self._by_name = library, {one.name: one for one in library.recordings}
        self._shows = lru_cache(maxsize=100_000)(self._compare)

    def marks(self, scenes: Iterable[Scene], question: str) -> list[Mark]:
        """The last for each moment."""
        marks = (self._mark(scene) for scene in verdicts(scenes) if is_about(scene, question))
        usable = (mark for mark in marks if mark.moment is not None or os.path.isfile(mark.picture))
        return list({mark.picture if mark.moment is None else mark.moment: mark for mark in usable}.values())

    def _mark(self, scene: Scene) -> Mark:
        (question,), frame, library = scene.questions, cover_frame(scene.frames), self._library
        moment, places = None, range(0)
        if recording := self._by_name.get(scene.id.rpartition("@")[0]):

            def place(time: float) -> int:
                own = library.times[recording.moments.start : recording.moments.stop]
                return recording.moments.start + int(own.searchsorted(time))

            if (near := place(frame.time - 0.0005)) in recording.moments and library.scene_id(
                near
            ) == scene.id:
                moment = near
                if played := scene.recording:
                    places = range(place(played.start), place(played.end + 0.0005))
        if os.path.isfile(frame.path):
            digest = content_digest(frame.path)
            copies = np.flatnonzero((library.picture_keys == image_key(digest)).any(axis=1))
            if moment is None or not (moment in copies or self._shows(moment, frame.path, digest)):
                moment, places = int(copies[0]) if len(copies) else None, range(0)
        said = _VERDICT.match(question.answers[0])
        return Mark(moment, bool(said and said[1]), frame.path, question, places)

    def _compare(self, moment: int, path: str, _digest: str) -> bool:
        def coarse(image: Image.Image) -> "np.typing.NDArray[np.int16]":
            return np.asarray(image.resize((16, 16), Image.Resampling.BOX), np.int16)

        recording = self._library.recording_of(moment)
        if Path(path).parent.name == recording.frame_folder(
            recording.cameras[0], self._library.clip.max_side
        ):
            return True
        marked = coarse(read_image(path))
        try:
            return bool(np.abs(marked - coarse(self._library.picture(moment, 640))).max() <= _SAME_LEVELS)
        except DriveLeoError:
            return True  # With the footage out of reach, the id is all that there is to go by.
