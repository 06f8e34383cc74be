"""What a scene has that other formats lack, carried beside them so that a round trip loses nothing."""

import os
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from drive_leo.errors import DriveLeoError
from drive_leo.files import check_version
from drive_leo.scenes import Frame, Recording, Scene, frames_from_images

from .paths import Root

DETAILS_KEY = "drive_leo"
DETAILS_VERSION = 1


class Details(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: int = DETAILS_VERSION
    times: list[float] | None = None
    cameras: list[str] | None = None
    drive: str | None = None
    recording: Recording | None = None


def details_of(scene: Scene, folder: str) -> dict[str, Any] | None:
    """None for a plain LingoQA clip. The recording's path is made relative to `folder`."""
    plain = scene.frames == frames_from_images(frame.path for frame in scene.frames)
    if plain and scene.drive is None and scene.recording is None:
        return None
    recording = scene.recording
    return Details(
        times=[frame.time for frame in scene.frames],
        cameras=[frame.camera for frame in scene.frames],
        drive=scene.drive,
        recording=recording and replace(recording, path=os.path.relpath(recording.path, folder)),
    ).model_dump(exclude_none=True)


def with_details(scene: Scene, stored: str | dict[str, Any], root: Root, folder: str) -> Scene:
    try:
        details = Details.model_validate_json(stored) if isinstance(stored, str) else Details(**stored)
        check_version(details.version, DETAILS_VERSION, f"its {DETAILS_KEY} entry")
        known = zip(scene.frames, details.times or [], details.cameras or [], strict=True)
        frames = tuple(Frame(frame.path, time, camera) for frame, time, camera in known)
    except (ValidationError, ValueError, TypeError):
        raise DriveLeoError(f"its {DETAILS_KEY} entry does not fit its images; remove the entry.") from None
    recording = details.recording
    recording = recording and replace(recording, path=root.require([folder], recording.path))
    return replace(scene, frames=frames, drive=details.drive, recording=recording)
