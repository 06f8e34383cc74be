"""What a run asks: each scene as its control shows it, what is left of it, and what decides its answers."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.predictions import Key, Prediction, key_of
from drive_leo.progress import track
from drive_leo.prompts.frames import choose_frames, moments
from drive_leo.scenes import Frame, Question, Scene, shown_digest
from drive_leo.storage.digests import digest_of
from drive_leo.tables import clean_text

CONTROLS = ("blind", "shuffled", "last-frame", "no-state")
_FILES_AT_ONCE = 8


@dataclass(frozen=True)
class Method:
    """How a run asks its questions. `seed` is the one that it samples with."""

    control: str | None = None
    visual_contribution: bool = False
    latin_square: bool = False
    skip_bad: bool = False
    unanswered_only: bool = False
    seed: int = 0

    def wanted(self, scene: Scene) -> list[Question]:
        return [question for question in scene.questions if not (self.unanswered_only and question.answers)]


@dataclass(frozen=True)
class SceneTask:
    """A scene as it is shown. By question id: its answers, and how often each wording came before."""

    scene: Scene
    answered: Mapping[str, str]
    draws: Mapping[str, int]

    @property
    def left(self) -> list[str]:
        return [question.id for question in self.scene.questions if question.id not in self.answered]


def scene_task(scene: Scene, done: Mapping[Key, Prediction], method: Method) -> SceneTask:
    answered, draws, asked = {}, {}, Counter[tuple[str | None, str]]()
    for question in scene.questions:
        if row := done.get(key_of(scene.id, question.id)):
            answered[question.id] = row.answer
        elif method.unanswered_only and question.answers:
            answered[question.id] = question.answers[0]
        draws[question.id] = asked[question.parent, question.question]
        asked[question.parent, question.question] += 1
    return SceneTask(scene, answered, draws)


def shown_frames(scenes: Sequence[Scene], control: str | None, seed: int) -> list[tuple[Frame, ...]]:
    """The frames that each scene's questions are asked about."""
    if control != "shuffled":
        return [() if control == "blind" else scene.frames for scene in scenes]
    seeing = [index for index, scene in enumerate(scenes) if scene.frames]
    if len(seeing) < 2:
        raise DriveLeoError("--control shuffled shows each scene another's frames; give at least two scenes.")
    # One cycle through all of the scenes leaves none with its own frames.
    cycle = random.Random(seed).sample(seeing, len(seeing))
    donors = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    return [scenes[donors.get(index, index)].frames for index in range(len(scenes))]


def shown_scenes(scenes: Sequence[Scene], control: str | None, seed: int) -> list[Scene]:
    """Each control takes one thing away, so a scene without its frames still has its state."""
    if control == "no-state" and not any(scene.state for scene in scenes):
        raise DriveLeoError("--control no-state hides the car's state, and no scene has one; leave it out.")
    return [
        replace(scene, frames=frames, state=None if control == "no-state" else scene.state, telemetry=())
        for scene, frames in zip(scenes, shown_frames(scenes, control, seed), strict=True)
    ]


def seen(scene: Scene, method: Method, model: Mapping[str, Any]) -> Scene:
    """With the frames that the model chooses alone, since clips share frames that others pass over."""
    frames, choice = scene.frames, model.get("prompt", {}).get("frames")
    with suppress(DriveLeoError):
        frames = choose_frames(frames, choice) if choice else frames
    if frames and method.control == "last-frame":
        frames = tuple(moments(frames)[-1])
    return replace(scene, frames=frames)


def conversation(scene: Scene, method: Method) -> list[Any]:
    """What, of a scene's other questions, bears on the answer to one."""
    parents = {question.id: question.parent for question in scene.questions if question.parent}
    found: list[Any] = [parents]
    if method.visual_contribution:
        found += [question.answers[:1] for question in scene.questions]
    if method.latin_square:
        found += [question.question for question in scene.questions]
    if method.unanswered_only:
        followed = set(parents.values())
        found += [(q.question, q.answers[:1]) for q in scene.questions if q.id in followed]
    return found


def input_digests(shown: Sequence[Scene], method: Method, model: Mapping[str, Any]) -> dict[str, str]:
    """A record's `inputs`: by scene, what decides its answers besides each question's own wording."""

    def digest(scene: Scene) -> tuple[str, str]:
        inputs = [shown_digest(seen(scene, method, model)), conversation(scene, method)]
        return clean_text(scene.id), digest_of(inputs)[:12]

    readers = ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        return dict(track(readers.map(digest, shown), "Checking frames", "scene", len(shown)))
    finally:
        readers.shutdown(cancel_futures=True)
