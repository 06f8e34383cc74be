"""DriveLM as scenes: one for each key frame, with its six cameras."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import Field, FiniteFloat

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.progress import track
from drive_leo.scenes import Frame, KeyObject, Question, Scene
from drive_leo.storage.files import StrPath, read_json

from .common.paths import Root
from .common.questions import check_question, given_answers
from .common.records import Record, Text, parse_record
from .common.results import BadInput, Prepared, output_folder, write_splits
from .llava import prepare_llava
from .nuscenes.prepare import CAMERAS

# The challenge numbers a frame's questions in this order, whatever the file's.
_STAGES = ("perception", "prediction", "planning", "behavior")


class _Pair(Record):
    Q: Text
    A: Text | None = None
    tag: tuple[int, ...] | None = None


class _Object(Record):
    box: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None = Field(None, alias="2d_bbox")
    Visual_description: Text | None = None
    Category: Text | None = None
    Status: Text | None = None


class _KeyFrame(Record):
    QA: dict[str, list[Any]]
    image_paths: dict[str, str]
    key_object_infos: dict[str, Any] | None = None


class _Drive(Record):
    key_frames: dict[str, Any]


def _taken_at(scene: Scene) -> int:
    """The timestamp that ends a nuScenes image's name. The file's key frames are not in time order."""
    stamp = re.search(r"__(\d+)\.\w+$", scene.frames[0].path)
    return int(stamp[1]) if stamp else 0


def _questions(key_frame: _KeyFrame, name: str, where: str, bad: BadInput) -> tuple[Question, ...]:
    stages = [*_STAGES, *(stage for stage in key_frame.QA if stage not in _STAGES)]
    questions = []
    for number, (stage, entry) in enumerate((s, entry) for s in stages for entry in key_frame.QA.get(s, [])):
        with bad.guard(f"{where}, question {number}"):
            pair = parse_record(_Pair, entry, "DriveLM")
            answers = given_answers([pair.A or ""])
            question = Question(f"{name}_{number}", pair.Q, answers, stage, tags=pair.tag or ())
            questions.append(check_question(question))
    return tuple(questions)


def _objects(key_frame: _KeyFrame, where: str, bad: BadInput) -> tuple[KeyObject, ...]:
    objects = []
    for tag, entry in (key_frame.key_object_infos or {}).items():
        with bad.guard(f"{where}, object {tag}"):
            one, camera = parse_record(_Object, entry, "DriveLM"), (*tag.split(","), "")[1].strip()
            if camera not in key_frame.image_paths:
                raise DriveLeoError(
                    "its tag names none of the frame's cameras; write it as <c1,CAM_FRONT,x,y>."
                )
            objects.append(KeyObject(tag, camera, one.box, one.Visual_description, one.Category, one.Status))
    return tuple(objects)


@typed_call
def prepare_drivelm(
    source: StrPath,
    out: StrPath,
    *,
    root: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write `scenes.jsonl` from DriveLM's JSON, with answers or without, or from its LLaVA-style file."""
    output_folder(out)
    if os.path.isdir(source):
        raise DriveLeoError(f"{source} is a folder; give one of DriveLM's JSON files.")
    drives, folder = read_json(source), os.path.realpath(Path(source).parent)
    fence, bad = Root(root or os.path.dirname(folder)), BadInput(skip_bad)
    if not isinstance(drives, dict):
        return prepare_llava(source, out, root=fence.folder, skip_bad=skip_bad, overwrite=overwrite)
    scenes: list[Scene] = []
    for drive, entry in track(drives.items(), "Reading DriveLM", "drive"):
        key_frames, found = {}, []
        with bad.guard(f"{source}, scene {drive}"):
            key_frames = parse_record(_Drive, entry, "DriveLM").key_frames
        for token, record in key_frames.items():
            name, where, frames = f"{drive}_{token}", f"{source}, key frame {token}", None
            with bad.guard(where):
                key_frame = parse_record(_KeyFrame, record, "DriveLM")
                if not key_frame.image_paths:
                    raise DriveLeoError("image_paths is empty; give its cameras' images.")
                # A file whose keys were sorted must not show a model the cameras in another order.
                paths = key_frame.image_paths
                frames = tuple(
                    Frame(fence.require_nuscenes([folder, fence.folder], paths[camera]), 0.0, camera)
                    for camera in sorted(paths, key=lambda camera: (*CAMERAS, camera).index(camera))
                )
            if frames:
                questions, objects = _questions(key_frame, name, where, bad), _objects(key_frame, where, bad)
                found.append(Scene(name, frames, questions, drive, objects=objects))
        scenes += sorted(found, key=_taken_at)
    return write_splits("prepare drivelm", out, {"scenes": scenes}, [source], bad, overwrite)
