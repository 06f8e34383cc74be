"""The report's one self-contained page: scores, plots by kind, failures with their frames, and records."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from drive_leo.evaluation.benchmarks.lingoqa import JUDGE
from drive_leo.evaluation.metrics.geometry import is_geometric
from drive_leo.evaluation.metrics.registry import BUILT_IN, PARTS
from drive_leo.evaluation.report.drawings import geometry_drawings, thumbnail
from drive_leo.evaluation.report.pairing import paired_intervals, pairs
from drive_leo.evaluation.report.table_forms import ScoreTable
from drive_leo.evaluation.result_files import Result
from drive_leo.evaluation.results import decimals, extent, main_metrics, metric_label, metrics_in
from drive_leo.progress import counted, track

KINDS_PLOTTED = 20
FRAMES_A_SCENE = 6


@dataclass(frozen=True)
class Mark:
    """A result's score on one kind of question. `run` is the result's place, which gives its colour."""

    run: int
    value: float
    low: float
    high: float


def _mark(run: int, scores: Mapping[str, Any], name: str) -> Mark:
    bounds = scores["intervals"][name] or dict.fromkeys(("low", "high"), scores[name])
    return Mark(run, scores[name], bounds["low"], bounds["high"])


def _plot(results: Sequence[Result], name: str) -> dict[str, Any]:
    scored = [(run, result) for run, result in enumerate(results) if name in result]
    kinds: dict[str, list[Mark]] = defaultdict(list)
    counts: dict[str, int] = {}
    for run, result in scored:
        for kind, scores in result["by_kind"].items():
            if name in scores:
                kinds[kind].append(_mark(run, scores, name))
                counts.setdefault(kind, scores["questions"])
    rows = [("All", sum(counts.values()), [_mark(run, result, name) for run, result in scored])]
    rows += [(kind, counts[kind], marks) for kind, marks in list(kinds.items())[:KINDS_PLOTTED]]
    if len(kinds) == 1:  # The metric applies to that kind alone.
        del rows[0]
    marks = [mark for _, _, marks in rows for mark in marks]
    # Scores that are not out of 100 get an axis that ends on a round number.
    farthest = max(max(-mark.low, mark.high) for mark in marks) or 1
    places = decimals(name, scored[0][1])
    reach = 100 if places == 1 else 10 ** math.floor(math.log10(farthest))
    low = min(0, min(mark.low for mark in marks) // reach * reach)
    high = max(reach, -(-round(max(mark.high for mark in marks), 6) // reach) * reach)
    title = " and ".join(dict.fromkeys(metric_label(name, result) for _, result in scored))
    return {
        "title": title,
        "rows": rows,
        "form": f"%.{places}f",
        "low": low,
        "high": high,
        "more": max(0, len(kinds) - KINDS_PLOTTED),
    }


def _gains(results: Sequence[Result], baseline: str | None) -> list[dict[str, Any]]:
    """The questions that flipped within each pair that has one source of verdicts."""
    gains = []
    for a, b in pairs(results, baseline):
        if a["verdicts"] == b["verdicts"]:
            before = {(row["segment_id"], row["question_id"]): row["correct"] for row in a["rows"]}
            changes = [row["correct"] - before[row["segment_id"], row["question_id"]] for row in b["rows"]]
            gains.append(
                {
                    "name": f"{b['name']} − {a['name']}",
                    "difference": 100 * sum(changes) / len(changes),
                    "interval": paired_intervals(a, b, ["correct"])["correct"],
                    "gained": changes.count(1),
                    "lost": changes.count(-1),
                }
            )
    return gains


def _picture(frame: Mapping[str, Any], several_cameras: bool) -> dict[str, Any]:
    return thumbnail(frame["path"]) | {
        "caption": frame["camera"] if several_cameras else f"{frame['time']:g} s"
    }


def _failures(results: Sequence[Result], limit: int) -> tuple[list[dict[str, Any]], int]:
    """The scenes with the most wrong answers, and how many scenes have any."""
    scenes: dict[str, dict[tuple[str, str], list[tuple[int, Any]]]] = defaultdict(lambda: defaultdict(list))
    wrong: dict[str, int] = defaultdict(int)
    frames: dict[str, Any] = {}
    for run, result in enumerate(results):
        frames = result["frames"] | frames
        for row in result["rows"]:
            if is_geometric(row["question"], tuple(row["references"])):
                continue
            scenes[row["segment_id"]][row["question_id"], row["question"]].append((run, row))
            if not row["correct"]:
                wrong[row["segment_id"]] += 1
    shown = []
    for scene_id in track(sorted(wrong, key=lambda key: -wrong[key])[:limit], "Drawing failures", "scene"):
        last = frames[scene_id][-FRAMES_A_SCENE:]
        several_cameras = len({frame["camera"] for frame in last}) > 1
        failed = [runs for runs in scenes[scene_id].values() if not all(row["correct"] for _, row in runs)]
        shown.append(
            {"id": scene_id, "frames": [_picture(f, several_cameras) for f in last], "questions": failed}
        )
    return shown, len(wrong)


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items() if value not in (None, ""))


def _record(result: Result) -> dict[str, str]:
    """What produced a result, in words."""
    record = {"Predictions": result["predictions"]}
    if run := result["run"]:
        model, peaks = run["model"], run["peak_memory"].items()
        record |= {
            "Model": f"{model['model']} (weights {model['weights']})",
            "Prompt": _listed(model["prompt"]),
            "Tiles a scene": ", ".join(
                f"{tiles} ({counted(n, 'scene')})" for tiles, n in run["tiles"].items()
            ),
            "Decoding": _listed(model["decoding"]),
            "Control": run["method"]["control"] or "none",
            "Scenes": f"{run['scenes']['path']} (fingerprint {run['scenes']['fingerprint']})",
            "Answering took": f"{run['seconds']:,.0f} s"
            + "".join(f"; peak {name} memory {size / 1e9:.1f} GB" for name, size in peaks),
            "Answered with": _listed(run["versions"]),
        }
    else:
        record["Model"] = "unknown: no record of the run lay beside the predictions"
    judge = result["judge"] or {}
    record |= {
        "References": f"{result['references']['path']} (fingerprint {result['references']['fingerprint']})",
        "Verdicts": result["verdicts"],
        "Judge's endpoint": judge.get("endpoint", ""),
        "Judge's prompt": judge.get("prompt" if JUDGE in result else "grade_prompt", ""),
        "Bootstrap": _listed(result["bootstrap"]),
        "Scored with": _listed(result["versions"]),
    }
    return {name: value for name, value in record.items() if value}


def _notes(results: Sequence[Result]) -> list[str]:
    """Each once, with the names of the results that it concerns unless that is all of them."""
    owners = defaultdict(list)
    for result in results:
        reasons = defaultdict(list)
        for name, reason in result["unavailable"].items():
            reasons[reason].append(BUILT_IN[name].label if name in BUILT_IN else name)
        absent = (f"Not scored: {', '.join(labels)}. {reason}" for reason, labels in reasons.items())
        for note in (*result["notes"], *absent):
            owners[note].append(result["name"])
    return [note if len(who) == len(results) else f"{', '.join(who)}: {note}" for note, who in owners.items()]


def render_page(
    results: Sequence[Result], table: ScoreTable, failure_limit: int, baseline: str | None = None
) -> str:
    names = dict.fromkeys([*main_metrics(*results), *(n for n in metrics_in(*results) if n not in PARTS)])
    failures, failed_scenes = _failures(results, failure_limit)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.jinja").render(
        results=results,
        extent=extent,
        table=table,
        notes=list(dict.fromkeys(table.notes + _notes(results))),
        verdicts=list(dict.fromkeys(result["verdicts"] for result in results)),
        gains=_gains(results, baseline),
        plots=[_plot(results, name) for name in names],
        drawings=geometry_drawings(results),
        failures=failures,
        failed_scenes=failed_scenes,
        records=[_record(result) for result in results],
    )
