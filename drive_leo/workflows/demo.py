"""The main job in one call: prepare the sample, answer its questions and score the answers."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drive_leo.data_prep.sample import prepare_sample
from drive_leo.evaluation.results import Result, format_result, one_line
from drive_leo.evaluation.rules import choices
from drive_leo.evaluation.scoring import score
from drive_leo.files import StrPath, cache_folder
from drive_leo.inference.interface import Predictor
from drive_leo.progress import notify
from drive_leo.scenes import fingerprint, read_scenes
from drive_leo.workflows.predict import predict
from drive_leo.workflows.workers import as_predictor


@dataclass(frozen=True)
class Demo:
    """`result` is what `score` returns. `predictor` is the loaded model, for whatever comes next."""

    scenes: Path
    predictions: Path
    result: Result
    predictor: Predictor


def sample_scenes(out: StrPath | None = None) -> Path:
    """The sample's evaluation scenes, prepared in `out` or else in the cache."""
    return Path(prepare_sample(out or cache_folder() / "sample")["val"])


def demo(
    model: StrPath | Predictor = "leo-small",
    out: StrPath | None = None,
    *,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
    judge: StrPath | None = None,
) -> Demo:
    """A second run with the same model takes up the first one's answers."""
    scenes = sample_scenes(out)
    notify(f"The sample is in {scenes.parent}. Loading the model, which is downloaded the first time.")
    model = as_predictor(model, device, settings)
    # Named for all that decides them, so that no run is refused for what an earlier one left.
    run = json.dumps([model.describe(), fingerprint(read_scenes(scenes))], sort_keys=True)
    predictions = scenes.with_name(f"answers-{hashlib.sha256(run.encode()).hexdigest()[:8]}.csv")
    predict(scenes, model, predictions)
    return Demo(scenes, predictions, score(predictions, scenes, judge=judge, device=device), model)


def _verdict(row: Mapping[str, Any], result: Result) -> str:
    """With no judge, an open answer that is not the reference may still be right."""
    if row["correct"]:
        return "right"
    return "wrong" if result["judge"] or choices(row["question"], row["references"], "") else "differs"


def format_demo(run: Demo) -> str:
    """Each scene's questions, answers and references, then the scores."""
    lines, scene = [], None
    for row in run.result["rows"]:
        if row["segment_id"] != scene:
            scene = row["segment_id"]
            lines += ["", scene]
        lines += [
            f"  {one_line(row['question'])}",
            f"    answer     {one_line(row['answer'])}  [{_verdict(row, run.result)}]",
            f"    reference  {one_line(row['references'][0])}",
        ]
    lines += ["", format_result(run.result), "", f"Scenes:  {run.scenes}", f"Answers: {run.predictions}"]
    return "\n".join(lines[1:])
