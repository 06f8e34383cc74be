"""Predict, score and report in one step, into one folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from drive_leo.evaluation.answers.references import read_references
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.report import report
from drive_leo.evaluation.result_files import PREDICTIONS_FILE, RESULT_FILE, Result, check_result_path
from drive_leo.evaluation.scoring import Scoring
from drive_leo.storage.files import StrPath, write_json
from drive_leo.workflows.engines import AnyModel
from drive_leo.workflows.predict import predict


def evaluate(
    scenes: StrPath,
    model: AnyModel = "leo-small",
    out: StrPath = "evaluation",
    *,
    metrics: str | Iterable[str] | None = None,
    judge: StrPath | Judge | None = None,
    judge_prompt: StrPath | None = None,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
    control: str | None = None,
    visual_contribution: bool = False,
    latin_square: bool = False,
    skip_bad: bool = False,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> Result:
    """Fill `out` with predictions.csv, result.json and report.html, and return what `score` would.

    It resumes as `predict` does. Questions that `skip_bad` leaves out count as wrong.
    With `nnodes`, the machine that wrote the answers scores them, and the others return an empty result.
    """
    out = Path(out)
    # What would stop the scoring is found before the hours of answering.
    read_references(scenes)
    check_result_path(out / RESULT_FILE)
    scoring = Scoring(metrics, judge, device, allow_missing=skip_bad, judge_prompt=judge_prompt).ready()

    predictions = out / PREDICTIONS_FILE
    answers = predict(
        scenes,
        model,
        predictions,
        device=device,
        dtype=dtype,
        settings=settings,
        control=control,
        visual_contribution=visual_contribution,
        latin_square=latin_square,
        skip_bad=skip_bad,
        nproc=nproc,
        nnodes=nnodes,
        torchrun=torchrun,
    )
    if not answers:
        return {}
    (result,) = scoring.results([predictions], scenes)
    write_json(out / RESULT_FILE, result)
    report(result, out / "report.html")
    return scoring.settle(result)
