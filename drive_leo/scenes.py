"""Scenes and their file: one JSON line a scene. Paths are absolute in memory and relative on disk."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError, with_config

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.storage.digests import content_digest, digest_of
from drive_leo.storage.files import StrPath, check_version, replacing

SCENE_FORMAT_VERSION = 3
"""Each version only added keys, so a line of an older one is a line of this one."""
FRONT_CAMERA = "front"
MAX_TEXT_LENGTH = 20_000
MAX_REASONING_LENGTH = 200_000
_ALWAYS_WRITTEN = ("time", "camera", "questions", "answers")

State = dict[str, JsonValue]
"""What the car knows of itself, such as `{"speed_mps": 8.1, "command": "turn left"}`."""

_checked = with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False))


@_checked
@dataclass(frozen=True, slots=True)
class Frame:
    """One image. Frames that share a `time`, in seconds, are one moment seen by several cameras."""

    path: str
    time: float = 0.0
    camera: str = FRONT_CAMERA


@_checked
@dataclass(frozen=True, slots=True)
class Question:
    """`parent` is the id of an earlier question that this one follows up.

    `source` says who wrote the answers where it was not the data set's authors: `derived` (by rule),
    `model` or `user`. `teacher` names the model that labelled it, and `confidence`, from 0 to 1, is how
    sure that model was. `tags` are DriveLM's measures: 0 accuracy, 1 judged, 2 language and 3 match.
    In a file of reviewed answers, `context` marks one that nobody reviewed, kept for its follow-ups.

    `reasoning` leads to the first answer. Without `learn`, the turn is history that training does not learn.
    `reviewer` saved the answers, and `replaces` holds those that the reviewer saw in their place.
    """

    id: str
    question: str
    answers: tuple[str, ...] = ()
    category: str | None = None
    parent: str | None = None
    source: str | None = None
    tags: tuple[int, ...] = ()
    teacher: str | None = None
    confidence: float | None = None
    context: bool = False
    reasoning: str | None = None
    learn: bool = True
    reviewer: str | None = None
    replaces: tuple[str, ...] | None = None


@_checked
@dataclass(frozen=True, slots=True)
class KeyObject:
    """An object that a scene's texts refer to by `tag`, such as `<c1,CAM_BACK,1088.3,497.5>`.

    `box` is its left, top, right and bottom, in pixels of the frame that `camera` took.
    """

    tag: str
    camera: str
    box: tuple[float, float, float, float] | None = None
    description: str | None = None
    category: str | None = None
    status: str | None = None


@_checked
@dataclass(frozen=True, slots=True)
class Recording:
    """The video that a scene was cut from, and its stretch, in seconds from the first frame."""

    path: str
    start: float
    end: float


@_checked
@dataclass(frozen=True, slots=True)
class Reading:
    """The car's state at one `time`, on the clock of a scene's frames."""

    time: float
    state: State = field(hash=False)


@_checked
@dataclass(frozen=True, slots=True)
class Scene:
    """A model is shown the `frames`, the `state` at the last of them, and `system` for its system prompt.

    `telemetry` is the state over time, for people to look at. No model is shown it.
    """

    id: str
    frames: tuple[Frame, ...]
    questions: tuple[Question, ...] = ()
    drive: str | None = None
    recording: Recording | None = None
    objects: tuple[KeyObject, ...] = ()
    state: State | None = field(default=None, hash=False)
    system: str | None = None
    telemetry: tuple[Reading, ...] = ()


_Part = TypeVar("_Part", Scene, Question)
_ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (Scene, Question)}


def frames_from_images(paths: Iterable[StrPath]) -> tuple[Frame, ...]:
    """Images in time order, as a front-camera clip at 1 Hz."""
    return tuple(Frame(os.path.abspath(path), float(second)) for second, path in enumerate(paths))


def question_fault(question: Question) -> str | None:
    """What keeps a question from being used, and how to mend it."""
    if not question.question.strip():
        return "is empty; write it or remove it."
    if max(map(len, (question.question, *question.answers))) > MAX_TEXT_LENGTH:
        return f"has a text of over {MAX_TEXT_LENGTH:,} characters; shorten it."
    if len(question.reasoning or "") > MAX_REASONING_LENGTH:
        return f"has reasoning of over {MAX_REASONING_LENGTH:,} characters; shorten it."
    if question.confidence is not None and not 0 <= question.confidence <= 1:
        return f"has the confidence {question.confidence:g}; give 0 to 1."
    return None


def root_fault(scene: Scene) -> str | None:
    """The same, for the text that all of a scene's questions share."""
    try:
        state = json.dumps(scene.state, ensure_ascii=False, allow_nan=False) if scene.state else ""
    except (TypeError, ValueError):
        return "has a state that JSON can't hold; give finite numbers, texts and lists of them."
    if max(len(state), len(scene.system or "")) > MAX_TEXT_LENGTH:
        return f"has a state or a system prompt of over {MAX_TEXT_LENGTH:,} characters; shorten it."
    return None


def check_scene(scene: Scene, where: str) -> None:
    """Refuse what the types alone allow but no command could use."""
    where = f"{where}: scene {scene.id!r}"
    if not scene.id.strip():
        raise DriveLeoError(f"{where} has an empty id; give it one.")
    if fault := root_fault(scene):
        raise DriveLeoError(f"{where} {fault}")
    earlier: set[str] = set()
    for question in scene.questions:
        if question.id in earlier:
            raise DriveLeoError(f"{where} has two questions with the id {question.id!r}; rename one.")
        if fault := question_fault(question):
            raise DriveLeoError(f"{where}: question {question.id!r} {fault}")
        if question.parent is not None and question.parent not in earlier:
            raise DriveLeoError(
                f"{where}: the parent {question.parent!r} of question {question.id!r} "
                "must be the id of an earlier question."
            )
        earlier.add(question.id)


def record_of(part: Any) -> dict[str, Any]:
    """The keys of a scene, or of a part of one, without those that say nothing."""
    values = ((key, getattr(part, key.name)) for key in fields(part))
    return {key.name: value for key, value in values if value != key.default or key.name in _ALWAYS_WRITTEN}


def from_record(kind: type[_Part], record: dict[str, Any], where: str) -> _Part:
    try:
        part: _Part = _ADAPTERS[kind].validate_python(record)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = "no such key" if problem["type"] == "unexpected_keyword_argument" else problem["msg"]
        key = ".".join(map(str, problem["loc"]))
        raise DriveLeoError(f"{where}: {key}: {reason}; docs/data.md gives the scene format.") from None
    return part


def scene_folder(path: StrPath) -> str:
    """The folder that a scene file's paths are relative to."""
    return os.path.dirname(os.path.realpath(path))


def parse_scene(line: str | bytes, folder: str, where: str) -> Scene:
    """Read one line of a scene file that lies in `folder`; `where` names the line in messages."""
    try:
        record = json.loads(line)
    except ValueError as error:
        raise DriveLeoError(
            f"{where} is not a scene ({error}); make a scene file with `drive-leo prepare`."
        ) from None
    if not isinstance(record, dict):
        raise DriveLeoError(f"{where} is not a scene; each line must be one JSON object.")
    check_version(record.pop("version", SCENE_FORMAT_VERSION), SCENE_FORMAT_VERSION, where)
    scene = from_record(Scene, record, where)
    check_scene(scene, where)

    def absolute(path: str) -> str:
        return os.path.normpath(os.path.join(folder, path))

    # Frames written without times are in order, a second apart, unless they name their cameras.
    untimed = not any("time" in frame or "camera" in frame for frame in record["frames"])
    frames = tuple(
        Frame(absolute(frame.path), float(index) if untimed else frame.time, frame.camera)
        for index, frame in enumerate(scene.frames)
    )
    recording = scene.recording and replace(scene.recording, path=absolute(scene.recording.path))
    return replace(scene, frames=frames, recording=recording)


def iter_scenes(path: StrPath) -> Iterator[Scene]:
    if not Path(path).is_file():
        problem = "is a folder" if Path(path).is_dir() else "does not exist"
        raise DriveLeoError(f"{path} {problem}; give a .jsonl scene file made by `drive-leo prepare`.")
    folder = scene_folder(path)
    first_seen: dict[str, int] = {}
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            scene = parse_scene(line, folder, f"{path}, line {number}")
            if first_seen.setdefault(scene.id, number) != number:
                raise DriveLeoError(
                    f"{path}, line {number}: the id {scene.id!r} is also on line {first_seen[scene.id]}; "
                    "rename one."
                )
            yield scene


@typed_call
def read_scenes(path: StrPath) -> list[Scene]:
    scenes = list(iter_scenes(path))
    if not scenes:
        raise DriveLeoError(f"{path} holds no scenes; make it again with `drive-leo prepare`.")
    return scenes


@lru_cache(maxsize=1024)
def _relative_folder(folder: str, start: str) -> str:
    return os.path.relpath(folder, start).replace(os.sep, "/")


def _relative(path: str, start: str) -> str:
    folder, name = os.path.split(path)
    folder = _relative_folder(folder or os.getcwd(), start)
    return name if folder == "." else f"{folder}/{name}"


def format_scene(scene: Scene, folder: str) -> str:
    """One line, without its ending, for a scene file that lies in `folder`."""

    def written(part: Any) -> dict[str, Any]:
        return record_of(part) | ({"path": _relative(part.path, folder)} if hasattr(part, "path") else {})

    # ASCII keeps U+2028 and its kin from breaking a line in other programs' readers.
    return json.dumps({"version": SCENE_FORMAT_VERSION, **record_of(scene)}, default=written)


def write_partial(partial: Path, path: StrPath, scenes: Iterable[Scene]) -> tuple[int, int]:
    """Fill the file that `replacing(path)` gave. Returns how many scenes and questions there were."""
    written: set[str] = set()
    folder, questions = scene_folder(partial), 0
    with partial.open("w", encoding="utf-8") as file:
        for scene in scenes:
            check_scene(scene, str(path))
            if scene.id in written:
                raise DriveLeoError(f"{path}: two scenes would have the id {scene.id!r}; rename one.")
            written.add(scene.id)
            questions += len(scene.questions)
            file.write(format_scene(scene, folder) + "\n")
    return len(written), questions


def _well_typed(scene: Scene, where: str) -> Scene:
    """A scene that a program built, as it will be read again. Nothing checked its types."""
    try:
        line = format_scene(scene, os.getcwd()) if isinstance(scene, Scene) else None
    except (TypeError, AttributeError):
        line = None
    if line is None:
        raise DriveLeoError(f"{where} is not a Scene of Frames, Questions and values that JSON can hold.")
    return parse_scene(line, os.getcwd(), where)


@typed_call
def write_scenes(path: StrPath, scenes: Iterable[Scene]) -> int:
    """Write all of the scenes or leave the file as it was. Returns how many there were."""
    typed = (_well_typed(scene, f"{path}: item {number}") for number, scene in enumerate(scenes, 1))
    with replacing(path) as partial:
        return write_partial(partial, path, typed)[0]


def _content(path: str) -> str | None:
    """A frame that can't be read is named by whoever comes to decode it."""
    return content_digest(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None


def shown_digest(scene: Scene) -> str:
    """Of all that a scene puts before a model ahead of a question. Frames are known by their content."""
    frames = [(_content(frame.path), float(frame.time), frame.camera) for frame in scene.frames]
    return digest_of([frames, scene.state or None, scene.system])


def fingerprint(scenes: Iterable[Scene]) -> str:
    """Identifies the scenes' text and their frames' names and sizes, wherever the files have moved.

    Frames are not read, as they are for `shown_digest`. What no model is shown, such as tags, teachers
    and key objects, is left out. Scenes with no key of format 3 have the value that stored runs hold.
    """
    digest = hashlib.sha256()
    for scene in scenes:
        frames = [
            (os.path.basename(frame.path), _size(frame.path), frame.time, frame.camera)
            for frame in scene.frames
        ]
        questions = [(q.id, q.question, q.answers, q.parent) for q in scene.questions]
        taught = [(q.id, q.reasoning, q.learn) for q in scene.questions if q.reasoning or not q.learn]
        newer = (
            [scene.state or None, scene.system, *taught]
            if scene.state or scene.system is not None or taught
            else []
        )
        digest.update(json.dumps([scene.id, frames, questions, *newer], sort_keys=True).encode())
    return digest.hexdigest()[:16]


def _size(path: str) -> int | None:
    try:
        return os.path.getsize(path)
    except OSError:
        return None
