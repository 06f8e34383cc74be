"""Other trainers' conversations as scenes. Samples that show the same become one scene."""

import os
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Question, Scene, State, frames_from_images, root_fault
from drive_leo.storage.digests import digest_of
from drive_leo.storage.files import StrPath
from drive_leo.tables import clean_text, iter_records, with_numbers

from ..common.details import DETAILS_KEY, Details, TurnDetails, parse_details, with_details
from ..common.named_media import by_time
from ..common.paths import some_of
from ..common.questions import check_question, given_answers, taken_apart
from ..common.results import BadInput, Prepared, output_folder, write_splits
from ..common.states import literal
from .grounding import BOX_UNITS, OBJECT_TAG, Grounding
from .labels import PLACEHOLDER, Labelled, between_placeholders, read_labels
from .media import Media, find_named
from .samples import SAMPLE_KEYS, Sample, Turn
from .showing import Finder, Shown
from .writing import turn_digest

_DRIVELM_ID = re.compile(r"([0-9a-f]{32})_[0-9a-f]{32}(?=_\d+$)")
_STATE_LINE = re.compile(r"The car's state: (\{.*\})\n")


@dataclass
class _Gathered:
    """A scene, and its questions so far, each with its place."""

    scene: Scene
    questions: dict[str, tuple[int, Question]] = field(default_factory=dict)


def _question(turn: Turn, text: str, grounding: Grounding, category: str | None) -> Question:
    asked = grounding.in_pixels(text)
    given, (within, answer) = (
        grounding.in_pixels(turn.reasoning),
        taken_apart(grounding.in_pixels(turn.answer)),
    )
    reasoning = "\n".join(dict.fromkeys(filter(None, (given, within)))) or None
    return check_question(
        Question("", asked, given_answers([answer]), category, reasoning=reasoning, learn=turn.learn)
    )


def _without_state(text: str) -> tuple[str, State | None]:
    """An export has the state in the first question, where another trainer's model sees it."""
    line = _STATE_LINE.match(text)
    if line and isinstance(state := literal(line[1]), dict):
        return text[line.end() :].strip(), state
    return text, None


def _stages(sample: Sample, media: Media) -> dict[int, int]:
    """By the number of turns, the pictures that they have been shown. A later turn may bring more."""
    counts = [len(PLACEHOLDER.findall(turn.question)) for turn in sample.turns]
    if media.clip or sum(counts) != len(media.names):
        return {len(counts): len(media.names)}
    ends = [place for place, count in enumerate(counts) if count and place]
    return {end: sum(counts[:end]) for end in (*ends, len(counts))}


class _Reader:
    def __init__(self, finder: Finder, boxes: str | None, ignored: Sequence[str]) -> None:
        self.finder, self.boxes, self.ignored = finder, boxes, ignored
        self.gathered: dict[object, _Gathered] = {}
        self.scene_ids: set[str] = set()
        self.repeats: dict[str, int] = {}
        self.unused: dict[str, None] = {}
        self.guessed = 0

    def _free(self, name: str, taken: Container[str]) -> str:
        """LLaVA's own mixtures repeat ids."""
        chosen = name
        while chosen in taken:
            self.repeats[name] = self.repeats.get(name, 1) + 1
            chosen = f"{name}-{self.repeats[name]}"
        return chosen

    def _questions_of(self, key: object, scene: Scene) -> dict[str, tuple[int, Question]]:
        if key not in self.gathered:
            if fault := root_fault(scene):
                raise DriveLeoError(f"it {fault}")
            self.gathered[key] = _Gathered(replace(scene, id=self._free(scene.id, self.scene_ids)))
            self.scene_ids.add(self.gathered[key].scene.id)
        return self.gathered[key].questions

    def _add_exported(self, sample: Sample, media: Media, details: Details) -> None:
        if len(details.turns or []) != len(sample.turns):
            raise DriveLeoError(f"its {DETAILS_KEY} entry does not fit its turns; remove the entry.")
        shown, texts = self.finder.shown(media, Labelled(""), "", False), [t.question for t in sample.turns]
        frames = frames_from_images(frame.path for frame in shown.frames)
        scene = Scene(details.scene or "", frames)
        scene = with_details(
            scene, details.model_copy(update={"turns": None}), self.finder.root, self.finder.folder
        )
        if texts:
            texts[0] = "".join(between_placeholders(texts[0])[len(frames) :]).strip() or texts[0]
            texts[0], state = _without_state(texts[0])
            scene = replace(scene, state=state) if state else scene
        if sample.system != clean_text(scene.system or ""):
            scene = replace(scene, system=sample.system or None)
        grounding, read, parent = Grounding(None, scene.frames, self.boxes), [], None
        for turn, text, kept in zip(sample.turns, texts, details.turns or (), strict=True):
            if details.version < 3 or kept.written == turn_digest(turn.question, turn.answer):
                answers = given_answers([turn.answer] * (kept.written is None))
                question = Question("", text, answers, learn=turn.learn)
            else:  # What was edited since counts as it now stands.
                question = _question(turn, text, grounding, None)
                kept = TurnDetails(**kept.model_dump(exclude={"question", "answer", "reasoning"}))
            read.append((kept.place, check_question(kept.restore(replace(question, parent=parent)))))
            parent = kept.id
        questions = self._questions_of((details.scene,), scene)
        for place, question in read:
            questions.setdefault(question.id, (place, question))

    def _shown(self, sample: Sample, media: Media, drivelm: bool) -> tuple[Shown, list[str]]:
        """With the system prompt and each question, less their placeholders and labels."""
        texts = [sample.system, *(turn.question for turn in sample.turns)]
        each = list(map(read_labels, texts))
        tagged = [one for one, text in zip(each, texts, strict=True) if PLACEHOLDER.search(text)]
        # Some files repeat a picture's tag in every turn.
        spread = len(tagged) > 1 and sum(len(PLACEHOLDER.findall(text)) for text in texts) == len(media.names)
        whole = "\n".join(texts)
        labels = read_labels(whole) if spread else (*tagged, Labelled(""))[0]
        return self.finder.shown(media, labels, whole, drivelm), [one.text for one in each]

    def _add_other(self, sample: Sample, media: Media, name: str) -> None:
        if not sample.turns:
            raise DriveLeoError("the conversation is empty; write it or remove the sample.")
        keys, drivelm = sample.keys, _DRIVELM_ID.match(name)
        shown, (system, *texts) = self._shown(sample, media, bool(drivelm))
        texts[0], state = _without_state(texts[0])
        if not state and isinstance(literal(keys.peek("state")), dict):
            state = literal(with_numbers(keys.take("state")))
        category, drive = (
            keys.text(k) if isinstance(keys.peek(k), str) else "" for k in ("category", "drive")
        )
        scene = Scene(drivelm[0], (), drive=drivelm[1]) if drivelm else Scene(name, (), drive=drive or None)
        scene = replace(scene, recording=shown.recording, state=state, system=system or None)
        filled = any(OBJECT_TAG.search(turn.question + turn.reasoning + turn.answer) for turn in sample.turns)
        objects, stages, done = keys.take("objects") if filled else None, [], 0
        for end, count in _stages(sample, media).items():
            frames = shown.frames if count == len(media.names) else shown.frames[:count]
            grounding = Grounding(objects, frames, self.boxes)
            turns = zip(sample.turns[:end], texts, strict=False)
            asked = [_question(turn, text, grounding, category or None) for turn, text in turns]
            # The turns before a new picture are learnt in a scene without it, and are history here.
            asked[:done] = (replace(question, learn=False) for question in asked[:done])
            stages.append((replace(scene, frames=by_time(frames)), asked))
            done = end
        for scene, asked in stages:
            key = scene.frames or object(), scene.recording, scene.system, scene.drive, digest_of(scene.state)
            self.guessed += shown.guessed and len(scene.frames) > 1 and key not in self.gathered
            questions, parent = self._questions_of(key, scene), None
            for place, question in enumerate(asked):
                own = self._free(f"{name}_{place + 1}" if place else name, questions)
                questions[own], parent = (len(questions), replace(question, id=own, parent=parent)), own

    def add(self, record: object, number: int) -> None:
        sample = Sample(record)
        name, details = sample.keys.text("id", "question_id"), sample.keys.take(DETAILS_KEY)
        media = find_named(sample, self.ignored)
        if details:
            stored = parse_details(with_numbers(details))
            self._add_exported(sample, media, stored.model_copy(update={"scene": stored.scene or name}))
        else:
            self._add_other(sample, media, name or f"sample-{number}")
        self.unused |= dict.fromkeys(
            key for key in (*sample.keys.left, *sample.unused) if key not in self.ignored
        )

    def scenes(self, source: StrPath, bad: BadInput) -> Iterator[Scene]:
        records = iter_records(source, bad, lambda record: any(key in record for key in SAMPLE_KEYS))
        for count, (unit, number, record) in enumerate(track(records, "Reading conversations", "sample"), 1):
            with bad.guard(f"{source}, {unit} {number}"):
                self.add(record, count)
        if self.unused:
            notify(f"{source}: ignoring {some_of([repr(key[:40]) for key in self.unused], 20)}.")
        if self.guessed:
            notify(
                f"Nothing tells when the pictures of {counted(self.guessed, 'scene')} were taken, so each "
                "camera's are 1 s apart; if they are several cameras' instead, name those with --cameras."
            )
        for one in self.gathered.values():
            placed = sorted(one.questions.values(), key=lambda pair: pair[0])
            yield replace(one.scene, questions=tuple(question for _, question in placed))


@typed_call
def prepare_llava(
    source: StrPath,
    out: StrPath,
    *,
    cameras: str | None = None,
    boxes: str | None = None,
    ignore_keys: Sequence[str] = (),
    root: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write `scenes.jsonl` from JSON or JSONL. Images are looked for beside the file, and in `root`.

    `cameras` names each moment's pictures, with commas between. `boxes` is the unit of those in the text.
    """
    if not os.path.isfile(source):
        raise DriveLeoError(f"{source} is not a file; give the conversations' JSON or JSONL file.")
    if boxes not in (None, *BOX_UNITS):
        raise DriveLeoError(f"--boxes is {boxes!r}; give {' or '.join(BOX_UNITS)}.")
    names = [name.strip() for name in cameras.split(",")] if cameras else []
    if not all(names) or len(set(names)) < len(names) or names == ["all"]:
        raise DriveLeoError(
            f"--cameras is {cameras!r}; give each picture's in their order, as in front,rear."
        )
    reader, bad = (
        _Reader(Finder(source, root, output_folder(out), names), boxes, ignore_keys),
        BadInput(skip_bad),
    )
    return write_splits(
        "prepare llava", out, {"scenes": reader.scenes(source, bad)}, [source], bad, overwrite
    )
