"""Predict, score and report in one step, into one folder."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.evaluation.answers.reference_files import read_references
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.metrics.registry import Metrics
from drive_leo.evaluation.report.writing import report_names, write_report
from drive_leo.evaluation.result_files import PREDICTIONS_FILE, RESULT_FILE, Result, is_older_result
from drive_leo.evaluation.scoring import Scoring
from drive_leo.storage.files import StrPath, write_json
from drive_leo.storage.outputs import claim
from drive_leo.workflows.engines import AnyModel
from drive_leo.workflows.predict import predict


@typed_call
def evaluate(
    scenes: StrPath,
    model: AnyModel = "leo-small",
    out: StrPath = "evaluation",
    *,
    metrics: Metrics = None,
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
    overwrite: bool = False,
) -> Result:
    """Fill `out` with predictions.csv, result.json and report.html, and return what `score` would.

    It resumes as `predict` does. Questions that `skip_bad` leaves out count as wrong.
    With `nnodes`, the machine that wrote the answers scores them, and the others return an empty result.
    """
    out = Path(out)
    # What would stop the scoring is found before the hours of answering.
    read_references(scenes)
    scoring = Scoring(metrics, judge, device, allow_missing=skip_bad, judge_prompt=judge_prompt).ready()
    predictions = out / PREDICTIONS_FILE
    # These follow from the predictions beside them, whose own record refuses other scenes or another model.
    claiming = claim(
        out,
        "evaluate",
        names=[RESULT_FILE, *report_names()],
        overwrite=overwrite or is_older_result(out / RESULT_FILE, predictions),
    )
    with ExitStack() as held:
        # Which of several machines will write is known only afterwards.
        outputs = held.enter_context(claiming) if nnodes == 1 else None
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
            overwrite=overwrite,
        )
        if nnodes > 1 and not answers:
            return {}
        outputs = outputs or held.enter_context(claiming)
        (result,) = scoring.results([predictions], scenes)
        write_json(outputs.path(RESULT_FILE), result)
        write_report(outputs, [result])
    return scoring.settle(result)
