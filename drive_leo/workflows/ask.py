"""Ask a model about images, or about a moment in a video."""

from collections.abc import Mapping
from typing import Any

from drive_leo.workflows.clips import Answers, Questions, checked_questions, frames_of
from drive_leo.workflows.engines import AnyModel, as_engine


def ask(
    media: Any,
    questions: Questions,
    model: AnyModel = "leo-small",
    *,
    at: float | None = None,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> Answers:
    """An answer to each question, about images in time order (paths, PIL images or arrays) or one video.

    Of a video, the model is given the five frames at 1 Hz that end at `at` seconds, or else on its last.
    """
    asked = checked_questions(questions)
    # The files are checked first, since a model takes a while to load.
    with frames_of(media, at) as frames:
        engine = as_engine(model, device, settings, dtype)
        return Answers(engine.answer(engine.encode(frames), asked), asked)
