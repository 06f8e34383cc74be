"""A sweep's one table: each setting's scores over its seeds, with intervals and cost."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from drive_leo.checkpoints.loading import load_processor
from drive_leo.errors import one_line
from drive_leo.evaluation.bootstrap import Estimator, Measure, difference
from drive_leo.evaluation.metrics.registry import chosen_metrics
from drive_leo.evaluation.printout import aligned
from drive_leo.evaluation.results import MODEL_LABELLED, decimals, estimate_text, metric_label
from drive_leo.evaluation.scoring import Scoring
from drive_leo.predictions import read_record, versions, write_spreadsheet
from drive_leo.progress import counted
from drive_leo.scenes import read_scenes
from drive_leo.storage.files import read_json, write_json
from drive_leo.storage.outputs import Claim
from drive_leo.training.run_folder import STATE_NAME
from drive_leo.workflows.sweep.file import Run, Setting, Sweep

SWEEP_FORMAT_VERSION = 1
TABLES = ("sweep.json", "sweep.csv")
HELD_OUT, BENCHMARK = "held_out", "benchmark"
_LABELS = {HELD_OUT: "Held out", BENCHMARK: "Benchmark"}
_DESCRIBES_A_PART = ("scenes", "questions", "references", "judge", "bootstrap", "model_labelled")


def _mean_over_seeds(measures: Sequence[Measure]) -> Estimator:
    return lambda weights: np.mean([measure(weights) for measure in measures], axis=0)


def _scores(
    settings: Sequence[Setting], part: str, scenes: Path, scoring: Scoring
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each setting's scores on one part, all from the same draws of scenes, and what describes them."""
    files = [run.folder / f"{part}.csv" for setting in settings for run in setting.runs]
    references, _, marker = marked = scoring.mark(files, scenes)
    summary = scoring.settle(scoring.summary(marked))
    (metric,) = chosen_metrics(scoring.metrics)
    marks = iter(marker.marks)
    by_seed = [[next(marks).measures[metric.name] for _ in setting.runs] for setting in settings]
    means = [_mean_over_seeds(measures) for measures in by_seed]
    metrics = [*means, *(difference(means[0], mean) for mean in means)]
    scene_ids = [item.key[0] for item in references.items]
    estimates = [
        {
            "value": float(each(np.ones((1, len(scene_ids))))[0]),
            "low": bounds and bounds[0],
            "high": bounds and bounds[1],
        }
        for each, bounds in zip(metrics, scoring.bootstrap.intervals(scene_ids, metrics), strict=True)
    ]
    scores = [
        {
            "score": estimates[row],
            "against_first": estimates[len(means) + row],
            "by_seed": [m.value for m in measures],
        }
        for row, measures in enumerate(by_seed)
    ]
    notes = {
        f"{setting.name} gives one answer to many questions, whatever the scene.": None
        for setting, own in zip((s for s in settings for _ in s.runs), marker.marks, strict=True)
        if own.details["one_answer"]
    }
    return scores, summary | {
        "metric": metric_label(metric.name, summary),
        "lower_is_better": metric.lower_is_better,
        "decimals": decimals(metric.name, summary),
        "notes": [*summary["notes"], *notes],
    }


def _training_seconds(run: Run) -> float:
    histories = (read_json(Path(stage.output, STATE_NAME))["log_history"] for stage in run.stages)
    return float(sum(entry.get("seconds", 0) for history in histories for entry in history))


def _cost(setting: Setting, held_out: Path) -> dict[str, float]:
    processor = load_processor(setting.runs[0].stages[-1].output)
    records = [read_record(run.folder / f"{HELD_OUT}.csv") for run in setting.runs]
    return {
        "prompt_tokens": fmean(len(processor.plan(scene).ids) for scene in read_scenes(held_out)),
        "training_seconds": fmean(map(_training_seconds, setting.runs)),
        "seconds_a_clip": fmean(each["seconds"] / each["scenes"]["scenes"] for each in records if each),
    }


def summarise(
    plan: Sweep, settings: Sequence[Setting], parts: Mapping[str, Path], scoring: Scoring
) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [
        {"name": each.name, "settings": each.overrides, "cost": _cost(each, parts[HELD_OUT])}
        for each in settings
    ]
    summaries = {}
    for part, scenes in parts.items():
        scores, summaries[part] = _scores(settings, part, scenes, scoring)
        for row, score in zip(rows, scores, strict=True):
            row[part] = score
    chosen = (min if summaries[HELD_OUT]["lower_is_better"] else max)(
        rows, key=lambda row: row[HELD_OUT]["score"]["value"]
    )
    notes = [
        "Brackets hold 95% intervals over scenes, of the mean over seeds. They leave out how seeds vary."
    ]
    if sum(row[HELD_OUT]["score"]["value"] == chosen[HELD_OUT]["score"]["value"] for row in rows) > 1:
        notes.insert(0, "The best held-out score is tied, and the first setting that has it is chosen.")
    notes += [f"{_LABELS[part]}: {note}" for part, summary in summaries.items() for note in summary["notes"]]
    if any(each.runs[0].stages[-1].model_settings.get("feature_cache") for each in settings):
        notes.append("Times leave out the encoders wherever the feature cache held their output.")
    return {
        "version": SWEEP_FORMAT_VERSION,
        "sweep": plan.model_dump(mode="json"),
        **{key: summaries[HELD_OUT][key] for key in ("metric", "lower_is_better", "decimals")},
        "chosen": chosen["name"],
        "rows": rows,
        "parts": {
            part: {key: summary[key] for key in _DESCRIBES_A_PART} for part, summary in summaries.items()
        },
        "notes": notes,
        "versions": versions(),
    }


def _measure_name(result: Mapping[str, Any]) -> str:
    labelled = any(part.get("model_labelled") for part in result["parts"].values())
    name = f"{result['metric']}{', lower is better' * result.get('lower_is_better', False)}"
    return f"{name}, {MODEL_LABELLED}" if labelled else name


def format_sweep(result: Mapping[str, Any]) -> str:
    several, form = len(result["sweep"]["seeds"]) > 1, f".{result.get('decimals', 1)}f"
    header = ["Setting"]
    for part in result["parts"]:
        header += [_LABELS[part], "Against first", *(["Seeds' range"] * several)]
    table = [[*header, "Tokens a clip", "Training, min", "Answering, s a clip"]]
    for number, row in enumerate(result["rows"]):
        cells = [one_line(row["name"])]
        for part in result["parts"]:
            score, by_seed = row[part], row[part]["by_seed"]
            cells += [estimate_text(**score["score"], form=form)]
            cells += [estimate_text(**score["against_first"], form=f"+{form}") if number else ""]
            cells += [f"{min(by_seed):{form}} to {max(by_seed):{form}}"] * several
        cost = row["cost"]
        cells += [f"{cost['prompt_tokens']:,.0f}", f"{cost['training_seconds'] / 60:.1f}"]
        table.append([*cells, f"{cost['seconds_a_clip']:.2f}"])
    sizes = ", ".join(
        f"{_LABELS[part].lower()} {counted(each['scenes'], 'scene')}"
        for part, each in result["parts"].items()
    )
    title = f"{_measure_name(result)}: {sizes}, seeds {', '.join(map(str, result['sweep']['seeds']))}"
    verdict = f"Chosen on the held-out clips: {one_line(result['chosen'])}."
    return "\n".join([title, "", *aligned(table), "", verdict, *result["notes"]])


def write_tables(outputs: Claim, result: Mapping[str, Any]) -> None:
    whole, numbers = map(outputs.path, TABLES)
    write_json(whole, result)
    lines = [
        {"setting": row["name"], "chosen": "yes" if row["name"] == result["chosen"] else "no"}
        | {
            f"{part}_{kind}{'' if end == 'value' else f'_{end}'}": value
            for part in result["parts"]
            for kind in ("score", "against_first")
            for end, value in row[part][kind].items()
        }
        | row["cost"]
        | {"metric": _measure_name(result)}
        for row in result["rows"]
    ]
    write_spreadsheet(numbers, list(lines[0]), [list(line.values()) for line in lines])
