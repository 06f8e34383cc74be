"""One table of results: the columns that were picked, the best marked, and the paired differences."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from drive_leo.errors import DriveLeoError, did_you_mean
from drive_leo.evaluation.benchmarks import lingoqa
from drive_leo.evaluation.benchmarks.lingoqa import JUDGE
from drive_leo.evaluation.bootstrap import Interval
from drive_leo.evaluation.cautions import different_frames_note
from drive_leo.evaluation.metrics.registry import BUILT_IN, in_order
from drive_leo.evaluation.report.pairing import control_of, paired_intervals, pairs
from drive_leo.evaluation.report.table_forms import Cell, Row, ScoreTable
from drive_leo.evaluation.result_files import Result
from drive_leo.evaluation.results import (
    better_note,
    decimals,
    is_lower_better,
    judge_note,
    labelled_note,
    metric_label,
    metrics_in,
)


def _frames_shown(result: Result) -> str:
    if not result["run"]:
        return ""
    frames = result["run"]["model"]["prompt"]["frames"]
    count = len(frames) if isinstance(frames, list) else frames
    return str({"blind": 0, "last-frame": 1}.get(control_of(result), count))


_FACTS: dict[str, tuple[str, Callable[[Result], str]]] = {
    "frames": ("Frames", _frames_shown),
    "control": ("Control", control_of),
    "cut_short": ("Cut short", lambda r: "" if r["cut_short"] is None else str(r["cut_short"])),
    "references": ("References", lambda r: "model-labelled" if r["model_labelled"] else ""),
}
"""The columns that are not scores."""


def _beside_published(results: Sequence[Result]) -> bool:
    return all(map(lingoqa.is_lingoqa, results))


def _chosen(results: Sequence[Result], columns: str | Iterable[str] | None) -> list[str]:
    scored = metrics_in(*results)
    if columns is None:
        facts = ["frames"] * any(result["run"] for result in results)
        facts += ["control"] * any(map(control_of, results))
        names = [*facts, *scored, *["cut_short"] * any(result["cut_short"] for result in results)]
        if _beside_published(results):
            theirs = in_order([*scored, *(name for row in lingoqa.ROWS for name in row.scores)])
            names = ["frames", *facts, *theirs, *names]
    else:
        typed = columns.split(",") if isinstance(columns, str) else columns
        typed = [name.strip() for name in typed if name.strip()]
        names = [name if name in scored else re.sub(r"[- ]", "_", name.lower()) for name in typed]
        known = [*scored, *_FACTS]
        for name in names or [""]:
            if name not in known:
                ending = ", since no result has it." if name in BUILT_IN else did_you_mean(name, known)
                raise DriveLeoError(
                    f"There is no column {name!r}{ending} --columns takes {', '.join(known)}."
                )
    # Whatever was picked, a reader must see which rows a model's labels decided.
    return list(dict.fromkeys(names + ["references"] * any(r["model_labelled"] for r in results)))


def _judged_by(result: Result, name: str) -> dict[str, Any]:
    """Who decided a metric, as far as it makes the metric another measure."""
    judge: dict[str, Any] = result["judge"]
    if source := result["metrics"][name].get("source"):
        return {"name": "version", **source}
    if BUILT_IN[name].graded or (name in (JUDGE, "cra", "cra_plus") and JUDGE in result):
        return {"name": BUILT_IN[JUDGE].label} if judge["is_lingo_judge"] else judge
    return {"name": "by rule"}


def _label(result: Result, name: str, results: Sequence[Result]) -> str:
    """A result's column for a metric. Two judges, or two prompts, never share one."""
    label, own = metric_label(name, result), _judged_by(result, name)
    rivals = (_judged_by(r, name) for r in results if name in r and metric_label(name, r) == label)
    judges = list({json.dumps(judge, sort_keys=True): judge for judge in rivals}.values())
    if len(judges) == 1:
        return label
    namesakes = [judge for judge in judges if judge["name"] == own["name"]]
    return f"{label}: {own['name']}" + (f" ({namesakes.index(own) + 1})" if len(namesakes) > 1 else "")


def _estimate(places: int, value: float, interval: Interval, sign: str = "") -> Cell:
    form = f"{sign}z.{places}f"
    aside = f"[{interval[0]:{form}}, {interval[1]:{form}}]" if interval else ""
    return Cell(f"{value:{form}}", aside, numbers=(value, *(interval or ())))


def _mark_best(rows: Sequence[dict[str, Cell]], lower: Collection[str]) -> None:
    """The best score of each column as it is printed, unless all are alike."""
    for label in {label for row in rows for label, cell in row.items() if cell.numbers}:
        values = {place: float(row[label].value) for place, row in enumerate(rows) if label in row}
        for place, value in values.items():
            if value == (min if label in lower else max)(values.values()) and len(set(values.values())) > 1:
                rows[place][label] = replace(rows[place][label], best=True)


def _published(names: Sequence[str]) -> tuple[list[tuple[str, dict[str, Cell]]], list[str]]:
    """The rows that have a score in one of these columns, and where they come from."""
    rows, sources = [], defaultdict(list)
    for row in lingoqa.ROWS:
        cells = {
            BUILT_IN[name].label: Cell(value, "(presumed)" if name.startswith("meteor") else "")
            for name, value in row.scores.items()
            if name in names
        }
        if cells:
            rows.append((row.model, cells | {"Frames": Cell("" if row.frames is None else str(row.frames))}))
            sources[row.source].append(row.model)
    cited = (f"{', '.join(dict.fromkeys(models))}: {source}" for source, models in sources.items())
    notes = [f"Sources. {'; '.join(cited)}."] if rows else []
    if any(cell.aside for _, cells in rows for cell in cells.values()):
        notes.append(
            "The Leo paper does not name its METEOR, so each stands under the variant presumed from its size."
        )
    return rows, notes


def _notes(results: Sequence[Result], names: Sequence[str]) -> list[str]:
    """What a reader of the table alone must know."""
    notes = ["Brackets hold 95% intervals, from a bootstrap over scenes.", better_note(*results)]
    notes += different_frames_note({r["name"]: r["run"] for r in results if not control_of(r)})
    for result in results:
        if result.get("one_answer"):
            notes.append(f"{result['name']} gives one answer to many questions, whatever the scene.")
        if result["judge"] and not result["judge"]["is_lingo_judge"]:
            notes.append(judge_note(result["judge"]))
        if labelled := result["model_labelled"]:
            notes.append(labelled_note(labelled))
        if (cut := result["cut_short"]) and "cut_short" not in names:
            notes.append(f"Answers of {result['name']} that were cut short: {cut:,}.")
    return list(dict.fromkeys(filter(None, notes)))


def _measured(results: Sequence[Result], names: Sequence[str]) -> tuple[list[str], list[dict[str, Cell]]]:
    """The columns' labels, and each result's cells under them."""
    heads: list[str] = []
    rows: list[dict[str, Cell]] = [{} for _ in results]
    beside_published = _beside_published(results)
    for name in names:
        for result, row in zip(results, rows, strict=True):
            if name in _FACTS:
                label, fact = _FACTS[name]
                row[label] = Cell(fact(result))
            elif name in result:
                label, bounds = _label(result, name, results), result["intervals"][name]
                row[label] = _estimate(
                    decimals(name, result), result[name], bounds and (bounds["low"], bounds["high"])
                )
            else:
                continue
            heads.append(label)
        if beside_published and any(name in row.scores for row in lingoqa.ROWS):
            heads.append(BUILT_IN[name].label)
    return list(dict.fromkeys(heads)), rows


def _difference(a: Result, b: Result, names: Sequence[str], results: Sequence[Result]) -> dict[str, Cell]:
    """B − A, in the columns that both have."""
    labels = {name: _label(b, name, results) for name in metrics_in(a) if name in b and name in names}
    shared = [name for name, label in labels.items() if _label(a, name, results) == label]
    intervals = paired_intervals(a, b, shared)
    return {
        labels[name]: _estimate(decimals(name, b), b[name] - a[name], intervals[name], "+") for name in shared
    }


def score_table(
    results: Sequence[Result], columns: str | Iterable[str] | None = None, baseline: str | None = None
) -> ScoreTable:
    """`columns` picks and orders metrics, `frames`, `control` and `cut_short`. `baseline` is a name."""
    names = _chosen(results, columns)
    (heads, cells), notes = _measured(results, names), _notes(results, names)
    if len({result["references"]["fingerprint"] for result in results}) > 1:
        notes.append("These results were scored on different questions, so their rows cannot be compared.")
    else:
        lower = {_label(r, n, results) for r in results for n in metrics_in(r) if is_lower_better(n, r)}
        _mark_best(cells, lower)
    if any(cell.best for row in cells for cell in row.values()):
        notes.append("The best measured score of each column is in bold.")

    differences = []
    for a, b in pairs(results, baseline):
        if row := _difference(a, b, names, results):
            differences.append((f"{b['name']} − {a['name']}", row))
        if b["scenes"] > 1 and not all(cell.aside for cell in row.values()):
            notes.append(f"Score {a['name']} and {b['name']} again for every interval of their difference.")
    if differences:
        notes.append("A difference whose interval holds 0 is within noise.")
    others, sources = _published(names) if _beside_published(results) else ([], [])

    def laid_out(rows: Iterable[tuple[str, dict[str, Cell]]]) -> list[Row]:
        return [(name, [row.get(label, Cell()) for label in heads]) for name, row in rows]

    measured = laid_out(zip((result["name"] for result in results), cells, strict=True))
    return ScoreTable(["Model", *heads], measured, laid_out(others), notes + sources, laid_out(differences))
