"""Ask a model about images, or about a moment in a video."""

from collections.abc import Mapping
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.workflows.clips import Answers, Model, Questions, checked_questions, checked_scene
from drive_leo.workflows.engines import AnyModel, as_engine


@typed_call
def ask(
    media: Any,
    questions: Questions,
    model: AnyModel = "leo-small",
    *,
    at: float | None = None,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
    system_prompt: str | None = None,
    state: Mapping[str, Any] | None = None,
    think: bool | None = None,
) -> Answers:
    """An answer to each question, about a Scene, images in time order (paths, PIL images, arrays) or a video.

    Its arguments are those of `load` and of `Model.encode`.
    """
    # The files are checked first, since a model takes a while to load.
    asked, scene = checked_questions(questions), checked_scene(media, at, state, system_prompt)
    loaded = Model(as_engine(model, device, settings, dtype))
    return loaded.encode(scene, at=at, system_prompt=system_prompt, think=think).ask(asked)
