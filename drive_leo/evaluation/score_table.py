"""One table of results: the columns that were picked, the best marked, and the paired differences."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from drive_leo.errors import DriveLeoError, did_you_mean
from drive_leo.evaluation import published
from drive_leo.evaluation.bootstrap import Interval
from drive_leo.evaluation.metrics import GRADED, JUDGE, JUDGED, METRICS, PROBES
from drive_leo.evaluation.pairing import control_of, paired_intervals, pairs
from drive_leo.evaluation.published import PUBLISHED, PUBLISHED_TITLE
from drive_leo.evaluation.results import (
    Result,
    judge_note,
    labelled_note,
    metric_label,
    metrics_in,
)
from drive_leo.evaluation.table_forms import Cell, Row, ScoreTable, as_latex, as_markdown

__all__ = ["PUBLISHED", "PUBLISHED_TITLE", "Cell", "ScoreTable", "as_latex", "as_markdown", "score_table"]


def _frames_shown(result: Result) -> str:
    if not result["run"]:
        return ""
    frames = result["run"]["model"]["prompt"]["frames"]
    count = len(frames) if isinstance(frames, list) else frames
    return str({"blind": 0, "last-frame": 1}.get(control_of(result), count))


_FACTS: dict[str, tuple[str, Callable[[Result], str]]] = {
    "frames": ("Frames", _frames_shown),
    "control": ("Control", control_of),
    "cut_short": ("Cut short", lambda r: "" if r.get("cut_short") is None else str(r["cut_short"])),
    "references": ("References", lambda r: "model-labelled" if r.get("model_labelled") else ""),
}
"""The columns that are not scores."""


def _chosen(results: Sequence[Result], columns: str | Iterable[str] | None) -> list[str]:
    scored = metrics_in(*results)
    if columns is None:
        facts = ["frames"] * any(result["run"] for result in results)
        facts += ["control"] * any(map(control_of, results))
        names = [*facts, *scored, *["cut_short"] * any(result.get("cut_short") for result in results)]
        if all(map(published.is_lingoqa, results)):
            theirs = metrics_in(*results, *(row.scores for row in published.ROWS))
            names = ["frames", *facts, *theirs, *names]
    else:
        typed = columns.split(",") if isinstance(columns, str) else columns
        names = [re.sub(r"[- ]", "_", name.strip().lower()) for name in typed if name.strip()]
        known = [*scored, *_FACTS]
        for name in names or [""]:
            if name not in known:
                ending = (
                    ", since no result has it." if name in METRICS | PROBES else did_you_mean(name, known)
                )
                raise DriveLeoError(
                    f"There is no column {name!r}{ending} --columns takes {', '.join(known)}."
                )
    # Whatever was picked, a reader must see which rows a model's labels decided.
    return list(dict.fromkeys(names + ["references"] * any(r.get("model_labelled") for r in results)))


def _labels(results: Sequence[Result], name: str) -> list[str]:
    """Each result's column for a metric. Two judges, or two prompts, never share one."""
    labels = [metric_label(name, result) for result in results]
    if name not in (*JUDGED, "cra", "cra_plus"):
        return labels
    judges = [r["judge"] if name in GRADED or JUDGE in r else None for r in results]
    judges = [
        {"name": METRICS[JUDGE]} if j and j["is_lingo_judge"] else j or {"name": "rule"} for j in judges
    ]
    for label in set(labels):
        places = [place for place, r in enumerate(results) if name in r and metric_label(name, r) == label]
        distinct = [judges[place] for place in places]
        distinct = [judge for at, judge in enumerate(distinct) if judge not in distinct[:at]]
        for place in places if len(distinct) > 1 else ():
            namesakes = [judge for judge in distinct if judge["name"] == judges[place]["name"]]
            number = f" ({namesakes.index(judges[place]) + 1})" if len(namesakes) > 1 else ""
            labels[place] = f"{label}: {judges[place]['name']}{number}"
    return labels


def _estimate(name: str, value: float, interval: Interval, sign: str = "") -> Cell:
    form = f"{sign}z.{2 if name == 'visual_contribution' else 1}f"
    aside = f"[{interval[0]:{form}}, {interval[1]:{form}}]" if interval else ""
    return Cell(f"{value:{form}}", aside, numbers=(value, *(interval or ())))


def _mark_best(rows: Sequence[dict[str, Cell]]) -> None:
    """The highest score of each column as it is printed, unless all are alike."""
    for label in {label for row in rows for label, cell in row.items() if cell.numbers}:
        values = {place: float(row[label].value) for place, row in enumerate(rows) if label in row}
        for place, value in values.items():
            if value == max(values.values()) > min(values.values()):
                rows[place][label] = replace(rows[place][label], best=True)


def _published(names: Sequence[str]) -> tuple[list[tuple[str, dict[str, Cell]]], list[str]]:
    """The rows that have a score in one of these columns, and where they come from."""
    rows, sources = [], defaultdict(list)
    for row in published.ROWS:
        cells = {
            METRICS[name]: Cell(value, "(presumed)" if name.startswith("meteor") else "")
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
    notes = ["Brackets hold 95% intervals, from a bootstrap over scenes."]
    for result in results:
        if result["judge"] and not result["judge"]["is_lingo_judge"]:
            notes.append(judge_note(result["judge"]))
        if labelled := result.get("model_labelled"):
            notes.append(labelled_note(labelled))
        if (cut := result.get("cut_short")) and "cut_short" not in names:
            notes.append(f"Answers of {result['name']} that were cut short: {cut:,}.")
    return list(dict.fromkeys(notes))


def score_table(
    results: Sequence[Result], columns: str | Iterable[str] | None = None, baseline: str | None = None
) -> ScoreTable:
    """`columns` picks and orders metrics, `frames`, `control` and `cut_short`. `baseline` is a name."""
    names = _chosen(results, columns)
    notes = _notes(results, names)
    beside_published = all(map(published.is_lingoqa, results))
    heads: list[str] = []
    cells: list[dict[str, Cell]] = [{} for _ in results]
    label_of: dict[tuple[int, str], str] = {}
    for name in names:
        if name in _FACTS:
            label, fact = _FACTS[name]
            heads.append(label)
            for result, row in zip(results, cells, strict=True):
                row[label] = Cell(fact(result))
            continue
        for result, row, label in zip(results, cells, _labels(results, name), strict=True):
            if name in result:
                bounds = result["intervals"][name]
                row[label] = _estimate(name, result[name], bounds and (bounds["low"], bounds["high"]))
                label_of[id(result), name] = label
                heads.append(label)
        if beside_published and any(name in row.scores for row in published.ROWS):
            heads.append(METRICS[name])
    heads = list(dict.fromkeys(heads))

    if len({result["references"]["fingerprint"] for result in results}) > 1:
        notes.append("These results were scored on different questions, so their rows cannot be compared.")
    else:
        _mark_best(cells)
        notes += ["The best measured score of each column is in bold."] * any(
            c.best for r in cells for c in r.values()
        )

    differences = []
    for a, b in pairs(results, baseline):
        shared = [name for name in names if label_of.get((id(a), name), "") == label_of.get((id(b), name))]
        row = {
            label_of[id(b), name]: _estimate(name, b[name] - a[name], interval, "+")
            for name, interval in paired_intervals(a, b, shared).items()
        }
        differences += [(f"{b['name']} − {a['name']}", row)] * bool(row)
        if b["scenes"] > 1 and not all(cell.aside for cell in row.values()):
            notes.append(
                f"Score {a['name']} and {b['name']} again for the intervals that their difference lacks."
            )
    if differences:
        notes.append("A difference whose interval holds 0 is within noise.")
    others, sources = _published(names) if beside_published else ([], [])

    def laid_out(rows: Iterable[tuple[str, dict[str, Cell]]]) -> list[Row]:
        return [(name, [row.get(label, Cell()) for label in heads]) for name, row in rows]

    measured = laid_out(zip((result["name"] for result in results), cells, strict=True))
    return ScoreTable(["Model", *heads], measured, laid_out(others), notes + sources, laid_out(differences))
