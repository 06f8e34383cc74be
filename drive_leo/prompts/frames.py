"""Choosing which of a scene's frames the model sees, and naming them in the prompt."""

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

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


def frame_labels(chosen: Sequence[AnyFrame]) -> list[str]:
    """`Frame1`, `CAM_FRONT` or `Frame1 CAM_FRONT`: whatever tells the frames apart. A lone one has none."""
    grouped = moments(chosen)
    several_cameras = len({frame.camera for frame in chosen}) > 1
    return [
        " ".join([f"Frame{number}"] * (len(grouped) > 1) + [frame.camera] * several_cameras)
        for number, moment in enumerate(grouped, 1)
        for frame in moment
    ]
