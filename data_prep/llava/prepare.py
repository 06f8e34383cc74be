"""LLaVA and InternVL conversations as scenes. Samples that show the same images become one scene."""

import base64
import hashlib
import os
import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.media.images import image_size
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Question, Scene
from drive_leo.storage.files import StrPath, replacing
from drive_leo.tables import iter_records, with_numbers

from ..common.details import DETAILS_KEY, Details, parse_details, with_details
from ..common.named_media import WHOLE, find_media, is_one_video, picture_frames, video_frames
from ..common.paths import IMAGE_SUFFIXES, Root
from ..common.questions import check_question, given_answers
from ..common.records import parse_record
from ..common.results import BadInput, Prepared, output_folder, write_splits
from .samples import PLACEHOLDER, TURNS_KEYS, Sample

_DRIVELM_ID = re.compile(r"([0-9a-f]{32})_[0-9a-f]{32}(?=_\d+$)")
_DATA_URL = re.compile(r"data:image/([a-z]+);base64,")


@dataclass
class _Gathered:
    """A scene, and its questions so far, each with its place."""

    scene: Scene
    questions: dict[str, tuple[int, Question]] = field(default_factory=dict)


def without_placeholders(question: str) -> str:
    return PLACEHOLDER.sub("", question).strip()


class _Reader:
    def __init__(self, source: StrPath, root: StrPath | None, out: Path) -> None:
        self.folder, self.out = os.path.realpath(Path(source).parent), out
        self.root = Root(root or self.folder)
        self.drivelm_root = self.root if root else Root(os.path.dirname(self.folder))
        self.gathered: dict[object, _Gathered] = {}
        self.scene_ids: set[str] = set()
        self.repeats: dict[str, int] = {}
        self.unpacked: set[str] = set()
        self.system_prompts = 0

    def _unused(self, name: str, taken: Container[str]) -> str:
        """LLaVA's own mixtures repeat ids."""
        chosen = name
        while chosen in taken:
            self.repeats[name] = self.repeats.get(name, 1) + 1
            chosen = f"{name}-{self.repeats[name]}"
        return chosen

    def _unpacked(self, name: str) -> str:
        """A picture that the file itself holds is saved, and stands by its path. Other names stay."""
        if not (start := _DATA_URL.match(name)):
            return name
        try:
            content = base64.b64decode(name[start.end() :])
        except ValueError:
            raise DriveLeoError("a picture's base64 text is damaged; write it again.") from None
        image_size("a picture in base64", content)
        path = self.out / "frames" / f"{hashlib.sha256(content).hexdigest()[:20]}.{start[1]}"
        with replacing(path) as partial:
            partial.write_bytes(content)
        self.unpacked.add(str(path))
        return str(path)

    def _scene(
        self,
        name: str,
        images: list[str],
        clip: list[str],
        stretch: tuple[float, float | None],
        details: Details | None,
    ) -> Scene:
        drivelm = _DRIVELM_ID.match(name)
        root = self.drivelm_root if drivelm and not details else self.root
        bases = list(dict.fromkeys([self.folder, root.folder, os.path.join(self.folder, "images")]))
        paths: list[str] = []
        for one in images + clip:
            if one in self.unpacked:
                paths.append(one)
            else:
                paths += [root.require_nuscenes(bases, one)] if drivelm else find_media(root, bases, one)
        scene = Scene(drivelm[0], (), drive=drivelm[1]) if drivelm else Scene(name, ())
        # What a sample calls its video is one, whatever its suffix, unless it is a picture.
        if is_one_video(paths) or (
            len(clip) == len(paths) == 1 and not paths[0].lower().endswith(IMAGE_SUFFIXES)
        ):
            frames, recording = video_frames(paths[0], self.out / "frames", stretch=stretch)
            scene = replace(scene, frames=frames, recording=recording)
        else:
            scene = replace(scene, frames=picture_frames(paths))
        if details:
            scene = with_details(replace(scene, id=details.scene or name), details, root, self.folder)
        return replace(scene, id=self._unused(scene.id, self.scene_ids))

    def add(self, record: object, number: int) -> None:
        sample = parse_record(Sample, record, "LLaVA")
        name = sample.id or f"sample-{number}"
        details = parse_details(with_numbers(sample.details)) if sample.details else None
        asked = [
            check_question(Question("", without_placeholders(q), given_answers([a])))
            for q, a in sample.exchanges()
        ]
        images, clip = ([self._unpacked(one) for one in names] for names in sample.media())
        if details and len(details.turns or []) != len(asked):
            raise DriveLeoError(f"its {DETAILS_KEY} entry does not fit its turns; remove the entry.")
        if not asked and not details:
            raise DriveLeoError("the conversation is empty; write it or remove the sample.")
        names = (*images, *clip)
        stretch = sample.stretch() if len(clip) == 1 or is_one_video(names) else WHOLE
        key = details.scene if details else (names or number, stretch)
        if key not in self.gathered:
            self.gathered[key] = _Gathered(self._scene(name, images, clip, stretch, details))
            self.scene_ids.add(self.gathered[key].scene.id)
        self.system_prompts += sample.has_system_prompt
        questions, parent = self.gathered[key].questions, None
        for turn, question in enumerate(asked):
            if details and details.turns:
                place, question = (
                    details.turns[turn].place,
                    details.turns[turn].restore(replace(question, parent=parent)),
                )
            else:
                place, unused = (
                    len(questions),
                    self._unused(f"{name}_{turn + 1}" if turn else name, questions),
                )
                question = replace(question, id=unused, parent=parent)
            questions.setdefault(question.id, (place, question))
            parent = question.id


@typed_call
def prepare_llava(
    source: StrPath,
    out: StrPath,
    *,
    root: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write `scenes.jsonl` from JSON or JSONL. Images are looked for beside the file, and in `root`."""
    if not os.path.isfile(source):
        raise DriveLeoError(f"{source} is not a file; give the conversations' JSON or JSONL file.")
    reader, bad = _Reader(source, root, output_folder(out)), BadInput(skip_bad)
    records = iter_records(source, bad, lambda record: any(key in record for key in TURNS_KEYS))
    for count, (unit, number, record) in enumerate(track(records, "Reading conversations", "sample"), 1):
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
    return write_splits("prepare llava", out, {"scenes": scenes}, [source], bad, overwrite)
