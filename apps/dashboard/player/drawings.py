"""What questions and answers point at: boxes and DriveLM's tags on their frames, and paths from above."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from drive_leo.boxes import find_boxes
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.shapes import read_boxes, read_path, reference_boxes, reference_path
from drive_leo.media import preview
from drive_leo.media.images import image_size
from drive_leo.progress import clock
from drive_leo.scenes import Frame, Scene

from ..templates import render
from .media import MEDIUM, Media
from .paths import Line, plot

_TAG = re.compile(r"<\s*(\w+)\s*,\s*(\w+)\s*,\s*(\d+\.?\d*)\s*,\s*(\d+\.?\d*)\s*>")
_MOST_SHAPES = 200
_TRUE = "True"
_size = lru_cache(1024)(image_size)


class Shape(NamedTuple):
    """A box or, where there is none, a ring at the point; in pixels. Its `tone` says whose it is."""

    name: str
    tone: str
    point: tuple[float, float]
    box: tuple[float, float, float, float] | None
    description: str | None = None


def _tone(number: int) -> str:
    return f"answer-{number % 3}"


def _tags(text: str) -> list[tuple[str, str, float, float]]:
    return [
        (name, preview.camera_name(Frame("", camera=camera)), float(x), float(y))
        for name, camera, x, y in _TAG.findall(text)
    ]


def _tagged(scene: Scene, texts: Sequence[str]) -> Iterator[tuple[Frame, Shape]]:
    """A tag is about the last moment. One that names no camera of the scene is not drawn."""
    if not (tags := dict.fromkeys(_tags("\n".join(texts)))):
        return
    known = {tag: one for one in scene.objects for tag in _tags(one.tag)}
    for frame in preview.around_the_car(preview.moments(scene.frames)[-1]):
        for tag in (tag for tag in tags if tag[1] == preview.camera_name(frame)):
            # A model's tag may miss the scene's own object.
            box, description = (one.box, one.description) if (one := known.get(tag)) else (None, None)
            yield frame, Shape(tag[0], "asked-for", tag[2:], box, description)


def _boxed(scene: Scene, asked: str, truth: str, answers: Mapping[str, str]) -> Iterator[tuple[Frame, Shape]]:
    true = reference_boxes(asked, truth)
    # Bare numbers in an answer are a box only where the reference is one, as in scoring.
    read = read_boxes if true else find_boxes
    groups = [("", "asked-for", find_boxes(asked)), (_TRUE, "true", true)]
    groups += [(name, _tone(number), read(text)) for number, (name, text) in enumerate(answers.items())]
    for name, tone, boxes in groups:
        for (x1, y1, x2, y2), place, _ in boxes:
            if place is None or place < len(scene.frames):
                corners = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
                frame = scene.frames[-1 if place is None else place]
                yield frame, Shape(name, tone, ((x1 + x2) / 2, corners[1]), corners)


def _lines(scene: Scene, asked: str, truth: str, answers: Mapping[str, str]) -> list[Line]:
    if reference_boxes(asked, truth):
        return []
    true = reference_path(truth)
    given = [
        Line(name, _tone(number), path)
        for number, (name, text) in enumerate(answers.items())
        if (path := read_path(text, len(true)) if true else reference_path(text))
    ]
    if given and not truth:
        plans = (q.answers[0] for q in scene.questions if q.category == "plan" and q.answers)
        true = reference_path(next(plans, ""))
    return [Line(_TRUE, "true", true)] * bool(true) + given


def _caption(scene: Scene, frame: Frame) -> str:
    camera = preview.camera_name(frame) if len({each.camera for each in scene.frames}) > 1 else ""
    time = clock(frame.time - preview.start_time(scene)) if len(preview.moments(scene.frames)) > 1 else ""
    return f"{camera} {time}".strip()


def drawings(
    media: Media,
    scene: Scene,
    asked: str,
    references: Sequence[str] = (),
    answers: Mapping[str, str] | None = None,
) -> str:
    """`answers` holds each model's by its name. Of several references, the first gives boxes and a path."""
    truth, answers = references[0] if references else "", answers or {}
    shapes: dict[Frame, list[Shape]] = defaultdict(list)
    if scene.frames:
        tagged = _tagged(scene, [asked, *references, *answers.values()])
        for frame, shape in islice((*tagged, *_boxed(scene, asked, truth, answers)), _MOST_SHAPES):
            shapes[frame].append(shape)
    pictures = []
    for frame, own in shapes.items():
        with suppress(DriveLeoError):  # The player says why a picture cannot be read.
            pictures.append(
                (_size(frame.path), media.picture(frame, 2 * MEDIUM), _caption(scene, frame), own)
            )
    lines = _lines(scene, asked, truth, answers)
    return render("player/drawings", "drawings", pictures, plot(lines) if lines else None)
