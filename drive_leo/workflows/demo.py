"""The main job in one call: prepare the sample, answer its questions and score the answers."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from drive_leo.arguments import typed_call
from drive_leo.data_prep.sample import prepare_sample
from drive_leo.errors import DriveLeoError, one_line
from drive_leo.evaluation.metrics.rules import choices
from drive_leo.evaluation.result_files import Result
from drive_leo.evaluation.results import format_result
from drive_leo.evaluation.scoring import score
from drive_leo.inference.interface import Engine
from drive_leo.inference.loading import engine_kind
from drive_leo.progress import notify
from drive_leo.scenes import fingerprint, read_scenes
from drive_leo.storage.files import StrPath, cache_folder
from drive_leo.workflows.engines import AnyModel, as_engine
from drive_leo.workflows.predict import predict

_RECIPE = "lingoqa-small"
# Some of the sample's questions are about motion, so it gets two frames; a tile each keeps the run short.
_SHOWN = {"frames": 2, "max_tiles": 2}
_EPOCHS = 3


class Answered(NamedTuple):
    predictions: Path
    result: Result


@dataclass(frozen=True)
class Demo:
    """`result` is what `score` returns. `predictor` is the loaded model, for whatever comes next.

    After a fine-tune they are the tuned model's, `tuned` is its folder, and `before` is how it did untrained.
    """

    scenes: Path
    predictions: Path
    result: Result
    predictor: Engine
    before: Answered | None = None
    tuned: Path | None = None


def sample_folder() -> Path:
    return cache_folder() / "sample"


def sample_scenes(out: StrPath | None = None, overwrite: bool = False) -> Path:
    """The sample's evaluation scenes, prepared in `out` or else in the cache."""
    return Path(prepare_sample(out or sample_folder(), overwrite=overwrite)["val"])


def _name(kind: str, scenes: Path, *deciding: object) -> Path:
    """Named for all that decides it, so that no run is refused for what an earlier one left."""
    run = json.dumps([*deciding, fingerprint(read_scenes(scenes))], sort_keys=True, default=str)
    return scenes.with_name(f"{kind}-{hashlib.sha256(run.encode()).hexdigest()[:8]}")


def _fine_tune(model: AnyModel, data: Path, device: str, dtype: str, shown: Mapping[str, Any]) -> Path:
    from drive_leo.training.launch import train

    if not isinstance(model, str | os.PathLike) or engine_kind(model) != "ours":
        raise DriveLeoError("--train needs a model that can be trained; give a preset, a YAML file or a run.")
    overrides = {"model": model, "epochs": _EPOCHS, "device": device, "dtype": dtype}
    overrides |= {f"model.{key}": value for key, value in shown.items()}
    notify(f"Fine-tuning {model} on {data}. Run this again to go on after an interruption.")
    places = {
        "data": data,
        "output": _name("tuned", data, overrides),
        "model.feature_cache": data.with_name("features"),
    }
    return train(_RECIPE, overrides | {key: str(path) for key, path in places.items()})


@typed_call
def demo(
    model: AnyModel = "leo-small",
    out: StrPath | None = None,
    *,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
    judge: StrPath | None = None,
    train: bool = False,
    dtype: str = "auto",
    judge_prompt: StrPath | None = None,
    overwrite: bool = False,
) -> Demo:
    """With `train`, first fine-tune on the sample's other scenes. A second run takes up the first's work."""
    scenes = sample_scenes(out, overwrite)
    notify(f"The sample is in {scenes.parent}. Loading the model, which is downloaded the first time.")

    def answer(predictor: Engine, name: str = "") -> Answered:
        run = _name("answers", scenes, predictor.describe())
        predictions = (run / name).with_suffix(".csv")
        predict(scenes, predictor, predictions, overwrite=overwrite)
        return Answered(
            predictions, score(predictions, scenes, judge=judge, device=device, judge_prompt=judge_prompt)
        )

    if not train:
        predictor = as_engine(model, device, settings, dtype)
        return Demo(scenes, *answer(predictor), predictor)
    settings = {**_SHOWN, **(settings or {})}
    tuned = _fine_tune(
        model, scenes.with_name("train.jsonl"), device, dtype, {key: settings[key] for key in _SHOWN}
    )
    before = answer(as_engine(model, device, settings, dtype), "before")
    predictor = as_engine(tuned, device, settings, dtype)
    return Demo(scenes, *answer(predictor, "after"), predictor, before, tuned)


def _verdict(row: Mapping[str, Any], result: Result) -> str:
    """With no judge, an open answer that is not the reference may still be right."""
    if row["correct"]:
        return "right"
    return "wrong" if result["judge"] or choices(row["question"], row["references"], "") else "differs"


def format_demo(run: Demo) -> str:
    """Each scene's questions, answers and references, then the scores."""
    results = {"before": run.before.result, "after": run.result} if run.before else {"answer": run.result}
    lines, scene = [], None
    for number, row in enumerate(run.result["rows"]):
        if row["segment_id"] != scene:
            scene = row["segment_id"]
            lines += ["", scene]
        lines.append(f"  {one_line(row['question'])}")
        for name, result in results.items():
            given = result["rows"][number]
            lines.append(f"    {name:<9}  {one_line(given['answer'])}  [{_verdict(given, result)}]")
        lines.append(f"    reference  {one_line(row['references'][0])}")
    for result in results.values():
        lines += ["", format_result(result)]
    lines += ["", f"Scenes:  {run.scenes}", f"Answers: {run.predictions}"]
    if run.before:
        lines += [f"Before:  {run.before.predictions}", f"Model:   {run.tuned}"]
    return "\n".join(lines[1:])
