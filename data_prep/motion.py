"""Questions about motion that no single frame can answer, made from any scenes of a car that drives forward.

A scene's middle moment gives three clips that end on the same picture: as driven, played backwards from
later, and standing. So a model that sees only the last frame can do no better than chance.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.media.images import fitted_size, read_image
from drive_leo.media.jpeg import is_saved, save_jpeg
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Frame, Question, Scene, read_scenes
from drive_leo.storage.files import StrPath

from .common.results import BadInput, Prepared, output_folder, write_splits
from .split import linked_groups

MIN_SHIFT = 0.01
_FLOW_SIDE = 320
_GRAIN = 2.0


def _asked(moving: str, direction: str | None = None) -> tuple[Question, ...]:
    pairs = {
        "moving": ("Is your car moving?", moving),
        "direction": ("Is your car going forward or backward?", direction),
    }
    return tuple(
        Question(name, text, (answer,), name, source="derived")
        for name, (text, answer) in pairs.items()
        if answer
    )


# Each kind's step through the source's moments, and its questions.
_KINDS = {
    "forward": (1, _asked("Yes, it is moving.", "It is going forward.")),
    "backward": (-1, _asked("Yes, it is moving.", "It is going backward.")),
    "standing": (0, _asked("No, it is standing still.")),
}


def _keeps_moving(pictures: Sequence[Image.Image]) -> bool:
    """Whether most of the view shifts at every step. Traffic that crosses a waiting car's view does not."""
    import cv2

    size = fitted_size(pictures[0].size, _FLOW_SIDE)
    greys = [
        np.asarray(picture.convert("L").resize((max(32, size[0]), max(32, size[1])))) for picture in pictures
    ]
    tracker = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flows = (tracker.calc(one, two, None) for one, two in pairwise(greys))  # type: ignore[call-overload]
    return all(np.median(np.hypot(flow[..., 0], flow[..., 1])) > MIN_SHIFT * size[0] for flow in flows)


def _saved(picture: Image.Image, folder: Path, *identity: object) -> str:
    """Every frame gets its own grain, or standing would be the only kind whose frames are equal."""
    digest = hashlib.sha256(repr(identity).encode() + picture.tobytes()).digest()
    path = folder / f"{digest[:10].hex()}.jpg"
    if not is_saved(path):
        pixels = np.asarray(picture)
        grain = np.random.default_rng(list(digest)).standard_normal(pixels.shape, np.float32) * _GRAIN
        save_jpeg(Image.fromarray((pixels + grain).round().clip(0, 255).astype(np.uint8)), path)
    return str(path)


def _three(scene: Scene, frames: int, folder: Path, seed: int) -> list[Scene] | str:
    """The three clips, or else why the scene gives none."""
    ordered = sorted(scene.frames, key=lambda frame: frame.time)
    moments = [list(group) for _, group in groupby(ordered, key=lambda frame: frame.time)]
    if (spare := len(moments) - (2 * frames - 1)) < 0:
        return f"with fewer than {2 * frames - 1} moments"
    moments = moments[spare // 2 :][: 2 * frames - 1]
    if len({tuple(frame.camera for frame in moment) for moment in moments}) > 1:
        return "whose cameras change from one moment to the next"
    pictures = [[read_image(frame.path) for frame in moment] for moment in moments]
    if not _keeps_moving([moment[0] for moment in pictures]):
        return "in which the car hardly moves"

    def shown(kind: str, step: int, back: int) -> list[Frame]:
        """All three kinds keep the times of the clip as driven, and the very file of its last picture."""
        places = zip(moments[frames - 1 - back], pictures[frames - 1 - step * back], strict=True)
        identity = (seed, scene.id, back, back and kind)
        return [replace(frame, path=_saved(picture, folder, *identity)) for frame, picture in places]

    return [
        Scene(
            f"{scene.id}-{kind}",
            tuple(frame for back in reversed(range(frames)) for frame in shown(kind, step, back)),
            questions,
            scene.drive,
        )
        for kind, (step, questions) in _KINDS.items()
    ]


def _with_drives(scenes: list[Scene]) -> list[Scene]:
    """Grain hides which clips share a picture, so those that do are given one drive, for `split`."""
    if all(scene.drive is not None for scene in scenes):
        return scenes
    firsts = {index: scenes[group[0]] for group in linked_groups(scenes) for index in group}
    return [replace(scene, drive=scene.drive or firsts[index].id) for index, scene in enumerate(scenes)]


def _clips(source: StrPath, frames: int, folder: Path, seed: int, bad: BadInput) -> Iterator[Scene]:
    unused, made = Counter[str](), 0
    for scene in track(_with_drives(read_scenes(source)), f"Making {Path(source).name}", "scene"):
        three: list[Scene] | str = []
        with bad.guard(f"{source}, scene {scene.id!r}"):
            three = _three(scene, frames, folder, seed)
        if isinstance(three, str):
            unused[three] += 1
        else:
            made += len(three)
            yield from three
    reasons = " and ".join(f"{counted(count, 'scene')} {why}" for why, count in unused.items())
    if reasons and not made:
        raise DriveLeoError(f"{source} has only {reasons}; give clips of a moving car, or fewer --frames.")
    if reasons:
        notify(f"{source}: left out {reasons}.")


@typed_call
def prepare_motion(
    sources: Sequence[StrPath],
    out: StrPath,
    *,
    frames: int = 3,
    seed: int = 0,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write a file of the same name for each scene file, with clips of `frames` moments under `frames/`."""
    if not sources:
        raise DriveLeoError("There is no scene file to make clips of; give one.")
    if frames < 2:
        raise DriveLeoError(f"--frames is {frames}; motion needs 2 or more.")
    folder, bad = output_folder(out), BadInput(skip_bad)
    splits = {Path(source).stem: _clips(source, frames, folder / "frames", seed, bad) for source in sources}
    if len(splits) < len(sources):
        raise DriveLeoError("Two of the scene files have the same name; give each its own --out.")
    return write_splits("prepare motion", out, splits, sources, bad, overwrite)
