"""LLaVA and InternVL conversations as scenes. Samples that show the same images become one scene."""

import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field

from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath
from drive_leo.media import video
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Frame, Question, Recording, Scene, frames_from_images
from drive_leo.tables import iter_records

from .details import DETAILS_KEY, Details, parse_details, with_details
from .paths import Root
from .questions import check_question, given_answers
from .records import Record, Text, parse_record
from .results import BadInput, Prepared, output_folder, write_splits

_ROLES = {"human": "asks", "user": "asks", "gpt": "answers", "assistant": "answers", "system": "system"}
_PLACEHOLDER = re.compile(r"(?:\b(?:Frame|Image)[- ]?\d+: ?)?<(?:image|video)> ?\n?")
_CAMERA = re.compile(r"CAM(?:_(?:FRONT|BACK|LEFT|RIGHT))+")
_DRIVELM_ID = re.compile(r"([0-9a-f]{32})_[0-9a-f]{32}(?=_\d+$)")


class _Message(Record):
    role: Text = Field(validation_alias=AliasChoices("from", "role"))
    text: Text | None = Field(validation_alias=AliasChoices("value", "content"))


class _Sample(Record):
    id: Text | None = None
    image: str | list[str] | None = Field(None, validation_alias=AliasChoices("image", "images"))
    video: str | None = None
    conversations: list[_Message] = Field(validation_alias=AliasChoices("conversations", "messages"))
    details: Any = Field(None, validation_alias=DETAILS_KEY)


@dataclass
class _Gathered:
    """A scene, and its questions so far, each with its place."""

    scene: Scene
    questions: dict[str, tuple[int, Question]] = field(default_factory=dict)


def without_placeholders(question: str) -> str:
    return _PLACEHOLDER.sub("", question).strip()


def _exchanges(messages: list[_Message]) -> Iterator[tuple[str, str]]:
    """The last question may go without an answer."""
    spoken = [message for message in messages if message.role.lower() != "system"]
    for index, message in enumerate(spoken):
        if _ROLES.get(message.role.lower()) != ("asks", "answers")[index % 2]:
            raise DriveLeoError(
                f"turn {index + 1} is from {message.role!r}; turns must go human, gpt, human."
            )
    texts = [message.text or "" for message in spoken] + [""]
    for question, answer in zip(texts[:-1:2], texts[1::2], strict=False):
        yield without_placeholders(question), answer


def _frames(paths: list[str]) -> tuple[Frame, ...]:
    """nuScenes' images of one moment are known by their folders; others are in time order."""
    cameras = [os.path.basename(os.path.dirname(path)) for path in paths]
    if len(set(cameras)) == len(paths) > 1 and all(map(_CAMERA.fullmatch, cameras)):
        return tuple(Frame(path, 0.0, camera) for path, camera in zip(paths, cameras, strict=True))
    return frames_from_images(paths)


class _Reader:
    def __init__(self, source: StrPath, root: StrPath | None, out: Path) -> None:
        self.folder, self.out = os.path.realpath(Path(source).parent), out
        self.root = Root(root or self.folder)
        self.drivelm_root = self.root if root else Root(os.path.dirname(self.folder))
        self.gathered: dict[object, _Gathered] = {}
        self.scene_ids: set[str] = set()
        self.repeats: dict[str, int] = {}
        self.system_prompts = 0

    def _unused(self, name: str, taken: Container[str]) -> str:
        """LLaVA's own mixtures repeat ids."""
        chosen = name
        while chosen in taken:
            self.repeats[name] = self.repeats.get(name, 1) + 1
            chosen = f"{name}-{self.repeats[name]}"
        return chosen

    def _scene(self, sample: _Sample, name: str, images: list[str], details: Details | None) -> Scene:
        drivelm = _DRIVELM_ID.match(name)
        root = self.drivelm_root if drivelm and not details else self.root
        bases = list(dict.fromkeys([self.folder, root.folder, os.path.join(self.folder, "images")]))
        frames = _frames([root.require(bases, image) for image in images])
        scene = Scene(drivelm[0], frames, drive=drivelm[1]) if drivelm else Scene(name, frames)
        if sample.video and not images:
            path = root.require(bases, sample.video)
            last, steps = video.probe(path).last, video.CLIP_FRAMES - 1
            times = [round(last * step / steps, 3) for step in range(steps + 1)]
            frames = tuple(video.save_frames(path, times, self.out / "frames"))
            scene = replace(scene, frames=frames, recording=Recording(path, 0.0, times[-1]))
        if details:
            scene = with_details(replace(scene, id=details.scene or name), details, root, self.folder)
        return replace(scene, id=self._unused(scene.id, self.scene_ids))

    def add(self, record: object, number: int) -> None:
        sample = parse_record(_Sample, record, "LLaVA")
        name = sample.id or f"sample-{number}"
        images = [
            image
            for image in ([sample.image] if isinstance(sample.image, str) else sample.image or [])
            if image
        ]
        details = parse_details(sample.details) if sample.details else None
        asked = [
            check_question(Question("", q, given_answers([a]))) for q, a in _exchanges(sample.conversations)
        ]
        if details and len(details.turns or []) != len(asked):
            raise DriveLeoError(f"its {DETAILS_KEY} entry does not fit its turns; remove the entry.")
        if not asked and not details:
            raise DriveLeoError("the conversation is empty; write it or remove the sample.")
        key = details.scene if details else (*images, sample.video) if images or sample.video else number
        if key not in self.gathered:
            self.gathered[key] = _Gathered(self._scene(sample, name, images, details))
            self.scene_ids.add(self.gathered[key].scene.id)
        self.system_prompts += any(message.role.lower() == "system" for message in sample.conversations)
        questions, parent = self.gathered[key].questions, None
        for turn, question in enumerate(asked):
            if details and details.turns:
                known = details.turns[turn]
                place, answers = known.place, question.answers + tuple(known.more_answers)
                text = known.question or question.question
                question = Question(
                    known.id, text, answers, known.category, parent, known.source, **known.marks()
                )
            else:
                place, unused = (
                    len(questions),
                    self._unused(f"{name}_{turn + 1}" if turn else name, questions),
                )
                question = replace(question, id=unused, parent=parent)
            questions.setdefault(question.id, (place, question))
            parent = question.id


def prepare_llava(
    source: StrPath, out: StrPath, *, root: StrPath | None = None, skip_bad: bool = False
) -> Prepared:
    """Write `scenes.jsonl` from JSON or JSONL. Images are looked for beside the file, and in `root`."""
    if not os.path.isfile(source):
        raise DriveLeoError(f"{source} is not a file; give the conversations' JSON or JSONL file.")
    reader, bad = _Reader(source, root, output_folder(out)), BadInput(skip_bad)
    records = track(iter_records(source, on_bad=bad), "Reading conversations", "sample")
    for count, (unit, number, record) in enumerate(records, 1):
        with bad.guard(f"{source}, {unit} {number}"):
            reader.add(record, count)
    if reader.system_prompts:
        notify(f"Left out {counted(reader.system_prompts, 'system prompt')}; a model sets its own.")
    scenes = [
        replace(
            one.scene, questions=tuple(q for _, q in sorted(one.questions.values(), key=lambda pair: pair[0]))
        )
        for one in reader.gathered.values()
    ]
    return write_splits(out, {"scenes": scenes}, [source], bad.skipped)
