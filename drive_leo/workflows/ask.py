"""Ask a model about images, or about a moment in a video."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath
from drive_leo.inference.interface import Answer, Predictor
from drive_leo.inference.pictures import as_frames
from drive_leo.media import video
from drive_leo.media.images import image_size
from drive_leo.scenes import MAX_TEXT_LENGTH, Frame
from drive_leo.workflows.workers import as_predictor


def _frames(media: Any, at: float | None, scratch: str) -> Sequence[Any]:
    frames = as_frames(media)
    if not frames:
        raise DriveLeoError("There is nothing to look at; give images in time order, or one video.")
    paths = [frame.path for frame in frames if isinstance(frame, Frame)]
    for path in paths:
        if Path(path).is_dir():
            raise DriveLeoError(f"{path} is a folder; give its images, as in {Path(path, '*.jpg')}.")
    if any(map(video.is_video, paths)):
        if len(frames) > 1:
            raise DriveLeoError("A video is asked about alone; give one video, or images only.")
        return video.save_clip(paths[0], at, scratch)
    if at is not None:
        raise DriveLeoError("--at picks a moment in a video; leave it out for images.")
    for path in paths:
        image_size(path)
    return frames


def ask(
    media: Any,
    questions: str | Sequence[str],
    model: StrPath | Predictor = "leo-small",
    *,
    at: float | None = None,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> list[Answer]:
    """An answer to each question, about images in time order (paths, PIL images or arrays) or one video.

    Of a video, the model is given the five frames at 1 Hz that end at `at` seconds, or else on its last.
    """
    questions = [questions] if isinstance(questions, str) else list(questions)
    if not questions or not all(map(str.strip, questions)):
        raise DriveLeoError("A question is empty; give each one as -q 'Is the light green?'.")
    if max(map(len, questions)) > MAX_TEXT_LENGTH:
        raise DriveLeoError(f"A question has over {MAX_TEXT_LENGTH:,} characters; shorten it.")
    with tempfile.TemporaryDirectory(prefix="drive-leo-") as scratch:
        # The files are checked first, since a model takes a while to load.
        frames = _frames(media, at, scratch)
        predictor = as_predictor(model, device, settings, dtype)
        return predictor.answer(predictor.encode(frames), questions)
