"""Whether torch.compile or int8 would pay on a CPU: their time and answers, beside the plain path's."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.measuring import machine, measure, show
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.inference.predictor import ScenePredictor
from drive_leo.progress import notify
from drive_leo.scenes import Scene, read_scenes

CPU = torch.device("cpu")


def _compile(model: Any) -> None:
    """The encoders alone: a tile's shape is fixed, and a tree's changes with every clip."""
    for encoder in model.encoders:
        encoder.backbone.compile(dynamic=False)


def _int8(model: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated it.
        for part in (model.encoders, model.language_model):
            torch.ao.quantization.quantize_dynamic(part, {torch.nn.Linear}, torch.qint8, inplace=True)


SHORTCUTS: dict[str, Callable[[Any], None]] = {"compile": _compile, "int8": _int8}


def _answers(predictor: ScenePredictor, scene: Scene) -> list[str]:
    questions = [each.question for each in scene.questions]
    return [answer.text for answer in predictor.answer(predictor.encode(scene.frames), questions)]


def trial(name: str, scenes: Sequence[Scene]) -> dict[str, Any]:
    """The variants take turns on each scene, so that a busy moment slows them alike."""
    predictors = {
        variant: ScenePredictor(load_model(resolve_model(name, {"max_new_tokens": 12})), name)
        for variant in ("plain", *SHORTCUTS)
    }
    for variant, apply in SHORTCUTS.items():
        apply(predictors[variant].model)
    runs: dict[str, list[Any]] = {variant: [] for variant in predictors}
    for scene in scenes:
        notify(f"Answering {scene.id}")
        for variant, predictor in predictors.items():
            runs[variant].append(measure(lambda p=predictor, s=scene: _answers(p, s), CPU))
    answers = {variant: [text for run in each for text in run.result] for variant, each in runs.items()}
    return {
        variant: {
            "first_clip_seconds": first.seconds,
            "later_seconds_a_clip": sum(run.seconds for run in later) / len(later),
            "answers": len(answers[variant]),
            "answers_changed": sum(a != b for a, b in zip(answers[variant], answers["plain"], strict=True)),
        }
        for variant, (first, *later) in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", help="a scene file")
    parser.add_argument("--model", default="leo-small")
    parser.add_argument("--clips", type=int, default=4, help="two or more, since the first one warms up")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    scenes = read_scenes(arguments.scenes)[: arguments.clips]
    if len(scenes) < 2:
        parser.error("give two clips or more")
    show({"machine": machine(CPU, torch.float32), **trial(arguments.model, scenes)}, arguments.json)


if __name__ == "__main__":
    main()
