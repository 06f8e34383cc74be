"""Choosing which of a scene's frames the model sees, and putting their names and its state in words."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import Picture, image_size, read_image
from drive_leo.scenes import Frame

AnyFrame: TypeAlias = Frame | Picture
Shown = TypeVar("Shown", bound=AnyFrame)


def size_of(frame: AnyFrame) -> tuple[int, int]:
    return frame.image.size if isinstance(frame, Picture) else image_size(frame.path)


def image_of(frame: AnyFrame) -> Image.Image:
    return frame.image if isinstance(frame, Picture) else read_image(frame.path)


def moments(frames: Sequence[Shown]) -> list[list[Shown]]:
    """The frames in time order, with the cameras of one moment together."""
    grouped: list[list[Shown]] = []
    for frame in sorted(frames, key=lambda frame: frame.time):
        if grouped and all(
            other.time == frame.time and other.camera != frame.camera for other in grouped[-1]
        ):
            grouped[-1].append(frame)
        else:
            grouped.append([frame])
    return grouped


def choose_frames(frames: Sequence[Shown], choice: int | Sequence[int]) -> tuple[Shown, ...]:
    """Every camera of the chosen moments: a count, evenly spaced and ending on the last, or indices."""
    grouped = moments(frames)
    if not grouped:
        return ()
    last = len(grouped) - 1
    if isinstance(choice, int):
        gaps = min(choice - 1, last)
        indices = {last - round(step * last / max(gaps, 1)) for step in range(gaps + 1)}
    else:
        for index in choice:
            if not -len(grouped) <= index <= last:
                raise DriveLeoError(
                    f"Frame index {index} is outside the clip of {frames[0].path}, which has {len(grouped)}; "
                    f"set frames to indices from 0 to {last}."
                )
        indices = {index % len(grouped) for index in choice}
    return tuple(frame for index in sorted(indices) for frame in grouped[index])


def seconds(chosen: Sequence[AnyFrame]) -> list[float]:
    """Each frame's time since the first, since where a clip lies in its recording says nothing of it."""
    return [round(frame.time - chosen[0].time, 9) for frame in chosen]


def frame_labels(chosen: Sequence[AnyFrame], *, named: bool = True, timed: bool = False) -> list[str]:
    """`Frame1`, `CAM_FRONT` or `Frame1 CAM_FRONT (0.5 s)`: what tells frames apart. A lone one has none."""
    grouped = moments(chosen)
    several_moments, several_cameras = len(grouped) > 1, len({frame.camera for frame in chosen}) > 1
    numbers = [number for number, moment in enumerate(grouped, 1) for _ in moment]
    labels = []
    for frame, number, time in zip(chosen, numbers, seconds(chosen), strict=True):
        names = ([f"Frame{number}"] * several_moments + [frame.camera] * several_cameras) * named
        clock = f"({f'{time:.2f}'.removesuffix('0')} s)"
        labels.append(" ".join(names + [clock] * (timed and several_moments)))
    return labels


def videos(chosen: Sequence[Shown]) -> list[list[Shown]]:
    """Each camera's frames, or nothing unless each has several, of one size and at different times."""
    cameras: dict[str, list[Shown]] = {}
    for frame in chosen:
        cameras.setdefault(frame.camera, []).append(frame)
    for frames in cameras.values():
        if len({frame.time for frame in frames}) < max(len(frames), 2) or len(set(map(size_of, frames))) > 1:
            return []
    return list(cameras.values())


def state_text(state: Mapping[str, Any] | None) -> str:
    """The line that follows the frames. Its keys are sorted, so that their order in a file does not count."""
    return (
        f"The car's state: {json.dumps(dict(state), ensure_ascii=False, sort_keys=True)}\n" if state else ""
    )
