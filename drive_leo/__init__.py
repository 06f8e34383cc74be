"""Teach a model to answer questions about driving video.

    model = drive_leo.load("runs/mine")
    clip = model.encode([first, last])
    clip.ask(["Is the light red?", "Why are we slowing?"], max_new_tokens=8)

Each name is imported when it is first used, so importing the package loads no heavy library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from drive_leo.errors import DriveLeoError
    from drive_leo.evaluation.comparison import compare
    from drive_leo.evaluation.scoring import score
    from drive_leo.inference.interface import Answer, Query
    from drive_leo.scenes import Frame, Question, Scene, read_scenes, write_scenes
    from drive_leo.training.launch import train
    from drive_leo.workflows.ask import ask
    from drive_leo.workflows.clips import Clip, Model, load
    from drive_leo.workflows.evaluate import evaluate
    from drive_leo.workflows.predict import predict

__all__ = [
    "Answer",
    "Clip",
    "DriveLeoError",
    "Frame",
    "Model",
    "Query",
    "Question",
    "Scene",
    "__version__",
    "ask",
    "compare",
    "evaluate",
    "load",
    "predict",
    "read_scenes",
    "score",
    "train",
    "write_scenes",
]

_NAMES_IN = {
    "errors": ["DriveLeoError"],
    "evaluation.comparison": ["compare"],
    "evaluation.scoring": ["score"],
    "inference.interface": ["Answer", "Query"],
    "scenes": ["Frame", "Question", "Scene", "read_scenes", "write_scenes"],
    "training.launch": ["train"],
    "workflows.ask": ["ask"],
    "workflows.clips": ["Clip", "Model", "load"],
    "workflows.evaluate": ["evaluate"],
    "workflows.predict": ["predict"],
}

if not TYPE_CHECKING:  # An editor would otherwise accept any mistyped name.

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_IN.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
