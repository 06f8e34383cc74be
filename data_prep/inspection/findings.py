"""A look at a scene file before training: what it holds, what is broken, and what a model would see."""

import os
import statistics
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError, one_line
from drive_leo.media.images import check_image
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Scene, read_scenes
from drive_leo.spec import DEFAULT_MODEL, NO_PARENT
from drive_leo.storage.digests import digest_of
from drive_leo.storage.files import StrPath, cache_folder, write_bytes
from drive_leo.storage.outputs import claim_file
from drive_leo.views import FrameView

from ..common.overlap import frame_identities
from .contact_sheet import as_given, contact_sheet

if TYPE_CHECKING:
    from drive_leo.prompts.processor import Processor

SHEET_SCENES = 12
_COMMONEST = 5
_LISTED = 10


@dataclass(frozen=True)
class Tokens:
    """A question's length runs from the system prompt and frames, through earlier turns, to its answer.

    `frames` counts the frames that the model is given, by their size, tiles and tokens.
    """

    model: str
    context: int
    median: int
    longest: int
    over_context: list[str]
    frames: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Shared:
    """The scenes that have a frame in common with another split, and the drives that are in both."""

    file: str
    scenes: list[str]
    drives: list[str]


@dataclass(frozen=True)
class Inspection:
    file: str
    scenes: int
    drives: int
    frames: int
    questions: int
    unanswered: int
    cameras: dict[str, int]
    categories: dict[str, int]
    commonest_questions: dict[str, int]
    commonest_answers: dict[str, int]
    missing_frames: list[str]
    unreadable_frames: list[str]
    shared: list[Shared]
    tokens: Tokens | None
    contact_sheet: str

    @property
    def problems(self) -> int:
        """What would stop training or prediction."""
        overruns = self.tokens.over_context if self.tokens else []
        return len(self.missing_frames) + len(self.unreadable_frames) + len(overruns)

    def text(self) -> str:
        lines = [
            self.file,
            f"  {counted(self.scenes, 'scene')}, {counted(self.frames, 'frame')}, "
            f"{counted(self.questions, 'question')} ({self.unanswered:,} without an answer), "
            f"drives: {self.drives or 'unknown'}",
        ]
        for title, counts in (("Cameras", self.cameras), ("Categories", self.categories)):
            if counts:
                lines.append(
                    f"  {title}: " + ", ".join(f"{one_line(name, 100)} {n:,}" for name, n in counts.items())
                )
        for title, counts in (("questions", self.commonest_questions), ("answers", self.commonest_answers)):
            if counts:
                lines += [
                    f"Commonest {title}",
                    *(f"  {n:>7,}  {one_line(text, 100)}" for text, n in counts.items()),
                ]
        if tokens := self.tokens:
            lines.append(
                f"Tokens with frames and answer, for {tokens.model}: median {tokens.median:,}, "
                f"longest {tokens.longest:,}, of a context of {tokens.context:,}"
            )
            lines += [
                f"  {counted(n, 'frame')} at {given}" for given, n in list(tokens.frames.items())[:_COMMONEST]
            ]
            lines += _listing("Over the context", tokens.over_context)
        lines += _listing("Missing frames", self.missing_frames)
        lines += _listing("Unreadable frames", self.unreadable_frames)
        for other in self.shared:
            lines += _listing(f"Clips shared with {other.file}", other.scenes)
            lines += _listing(f"Drives shared with {other.file}", other.drives) if other.drives else []
        return "\n".join([*lines, f"Contact sheet: {self.contact_sheet}"])


def _listing(title: str, items: Sequence[str]) -> list[str]:
    more = [f"  and {len(items) - _LISTED:,} more, which --json lists"] if len(items) > _LISTED else []
    return [f"{title}: {len(items):,}", *(f"  {one_line(item, 400)}" for item in items[:_LISTED]), *more]


def _fault(path: str) -> str | None:
    try:
        check_image(path)
    except DriveLeoError as error:
        return str(error)
    return None


def _faults(paths: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        found = (
            f for start in range(0, len(paths), 256) for f in pool.map(_fault, paths[start : start + 256])
        )
        checked = zip(paths, track(found, "Decoding frames", "frame", len(paths)), strict=True)
        return {path: fault for path, fault in checked if fault}


def _shared(scenes: list[Scene], other: StrPath) -> Shared:
    others = read_scenes(other)
    identities = frame_identities(scenes + others)
    theirs = {identities[frame.path] for scene in others for frame in scene.frames}
    both = [scene.id for scene in scenes if any(identities[frame.path] in theirs for frame in scene.frames)]
    drives = {scene.drive for scene in scenes} & {scene.drive for scene in others}
    return Shared(str(other), both, sorted(drive for drive in drives if drive is not None))


def _tokens(scenes: list[Scene], processor: "Processor", model: str) -> Tokens:
    from drive_leo.prompts.turns import Anchor

    @lru_cache(maxsize=100_000)
    def turn_length(question: str, answer: str, follows: bool, reasoning: str | None) -> int:
        turn = processor.turn(Anchor(), question, answer, 0 if follows else NO_PARENT, reasoning)
        return len(turn.question) + len(turn.answer)

    lengths, over, given = [], [], Counter[str]()
    for scene in track(scenes, "Counting tokens", "scene"):
        try:
            view = processor.view(scene)
        except DriveLeoError as error:
            over.append(f"scene {scene.id}: {error}")
            continue
        given.update(map(as_given, view.frames))
        ends: dict[str | None, int] = {None: view.tokens}
        for q in scene.questions:
            turn = max(
                turn_length(q.question, answer, q.parent is not None, q.reasoning)
                for answer in q.answers or [""]
            )
            ends[q.id] = ends[q.parent] + turn
            if ends[q.id] > processor.spec.context:
                over.append(f"scene {scene.id}, question {q.id}: {ends[q.id]:,} tokens")
        lengths += [ends[q.id] for q in scene.questions] or [ends[None]]
    median, longest = statistics.median_low(lengths or [0]), max(lengths, default=0)
    return Tokens(model, processor.spec.context, median, longest, over, dict(given.most_common()))


def _processor(model: str | None) -> "tuple[Processor | None, str]":
    if model == "none":
        return None, model
    from drive_leo.checkpoints.loading import load_processor

    try:
        return load_processor(model or DEFAULT_MODEL), model or DEFAULT_MODEL
    except DriveLeoError as error:
        if model:
            raise
        notify(f"Tokens and tiles are left out, since {DEFAULT_MODEL} can't be loaded: {error}")
        return None, DEFAULT_MODEL


def _views(scene: Scene, processor: "Processor | None") -> Sequence[FrameView]:
    try:
        if processor:
            return processor.view(scene).frames
    except DriveLeoError:
        pass  # The report names it, and the sheet shows what there is of it.
    return [FrameView(frame, (), 0) for frame in scene.frames]


def _draw(
    shown: list[tuple[Scene, Sequence[FrameView]]], scenes: Path, chosen: StrPath | None, overwrite: bool
) -> Path:
    """The sheet goes where it was asked for, or beside the scenes, or in the cache if it may not go there."""
    sheet = Path(chosen or scenes.with_suffix(".contact.jpg"))
    picture = contact_sheet(shown, sheet.suffix)
    try:
        with claim_file(sheet, "inspect", inputs=[scenes], overwrite=overwrite) as staged:
            staged.write_bytes(picture)
    except DriveLeoError as error:
        if chosen:
            raise
        notify(f"The contact sheet goes in the cache. {error}")
        sheet = cache_folder() / "sheets" / digest_of(str(scenes.resolve()))[:8] / sheet.name
        write_bytes(sheet, picture)
    return sheet


@typed_call
def inspect_scenes(
    scenes: StrPath,
    *,
    model: StrPath | None = None,
    against: Sequence[StrPath] = (),
    sheet: StrPath | None = None,
    overwrite: bool = False,
) -> Inspection:
    """Decodes every frame, and loads no weights. `model` is the default one unless given; `none` is none.

    `against` names the other splits, which for train, val and test are by default those beside it.
    """
    path = Path(scenes)
    if sheet and Path(sheet).suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise DriveLeoError(f"--sheet is {sheet}; give a name that ends in .jpg or .png.")
    everything, (processor, model) = read_scenes(path), _processor(os.fspath(model) if model else None)
    splits = [path.with_name(f"{name}.jsonl") for name in ("train", "val", "test")]
    against = against or [other for other in splits if path in splits and other != path and other.exists()]
    questions = [question for scene in everything for question in scene.questions]
    paths = list(dict.fromkeys(frame.path for scene in everything for frame in scene.frames))
    spread = everything[:: max(1, len(everything) // SHEET_SCENES)][:SHEET_SCENES]
    sheet = _draw([(scene, _views(scene, processor)) for scene in spread], path, sheet, overwrite)
    faults = _faults(paths)
    whole = [scene for scene in everything if not any(frame.path in faults for frame in scene.frames)]
    return Inspection(
        file=str(path),
        scenes=len(everything),
        drives=len({scene.drive for scene in everything} - {None}),
        frames=len(paths),
        questions=len(questions),
        unanswered=sum(not question.answers for question in questions),
        cameras=dict(Counter(frame.camera for scene in everything for frame in scene.frames)),
        categories=dict(Counter(q.category for q in questions if q.category).most_common()),
        commonest_questions=dict(Counter(q.question for q in questions).most_common(_COMMONEST)),
        commonest_answers=dict(Counter(q.answers[0] for q in questions if q.answers).most_common(_COMMONEST)),
        missing_frames=[frame for frame in faults if not os.path.exists(frame)],
        unreadable_frames=[fault for frame, fault in faults.items() if os.path.exists(frame)],
        shared=[_shared(everything, other) for other in against],
        tokens=_tokens(whole, processor, model) if processor else None,
        contact_sheet=str(sheet),
    )
