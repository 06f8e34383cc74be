"""Whether torch.compile or int8 would pay on a CPU: their time and answers, beside the plain path's."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.harness.measuring import Measured, machine, measure, show
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.evaluation.metrics.rules import chooses_right
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.progress import notify
from drive_leo.scenes import Scene, read_scenes

CPU = torch.device("cpu")


def _compile(model: Any) -> None:
    """The encoders alone: a tile's shape is fixed, and a tree's changes with every clip."""
    for encoder in model.encoders:
        encoder.backbone.compile(dynamic=False)


def _int8(*parts: torch.nn.Module) -> None:
    quantization = torch.ao.quantization
    scheme = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated it.
        for part in parts:
            quantization.quantize_dynamic(part, scheme, inplace=True)


SHORTCUTS: dict[str, Callable[[Any], None]] = {
    "compile": _compile,
    "int8": lambda model: _int8(model.encoders, model.language_model),
    "int8-encoders": lambda model: _int8(model.encoders),
}


def _answers(engine: SceneEngine, scene: Scene) -> list[str]:
    questions = [each.question for each in scene.questions]
    return [answer.text for answer in engine.answer(engine.encode(scene.frames), questions)]


def trial(name: str, scenes: Sequence[Scene], shortcuts: Sequence[str]) -> dict[str, Any]:
    """The variants take turns on each scene, so that a busy moment slows them alike."""
    predictors = {
        variant: SceneEngine(load_model(resolve_model(name, {"max_new_tokens": 12})), name)
        for variant in ("plain", *shortcuts)
    }
    for variant in shortcuts:
        SHORTCUTS[variant](predictors[variant].model)
    runs: dict[str, list[Measured]] = {variant: [] for variant in predictors}
    for scene in scenes:
        notify(f"Answering {scene.id}")
        for variant, engine in predictors.items():
            runs[variant].append(measure(partial(_answers, engine, scene), CPU))
    questions = [question for scene in scenes for question in scene.questions]
    answers = {variant: [text for run in each for text in run.result] for variant, each in runs.items()}
    return {
        variant: {
            "first_clip_seconds": first.seconds,
            "later_seconds_a_clip": sum(run.seconds for run in later) / len(later),
            "answers": len(questions),
            "changed": sum(a != b for a, b in zip(answers[variant], answers["plain"], strict=True)),
            "right": sum(
                chooses_right(each.question, each.answers, text)
                for each, text in zip(questions, answers[variant], strict=True)
            ),
        }
        for variant, (first, *later) in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", help="a scene file with references")
    parser.add_argument("--model", default="leo-small")
    parser.add_argument("--only", nargs="+", choices=list(SHORTCUTS), default=list(SHORTCUTS))
    parser.add_argument("--clips", type=int, default=4, help="two or more, since the first one warms up")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    scenes = read_scenes(arguments.scenes)[: arguments.clips]
    if len(scenes) < 2:
        parser.error("give two clips or more")
    results = {"machine": machine(CPU, torch.float32)} | trial(arguments.model, scenes, arguments.only)
    show(results, arguments.json)


if __name__ == "__main__":
    main()
