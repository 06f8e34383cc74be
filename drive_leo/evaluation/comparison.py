"""Whether one run beats another: a paired bootstrap over scenes, and the questions that flipped."""

from collections.abc import Mapping, Sequence
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.errors import one_line
from drive_leo.evaluation.bootstrap import RESAMPLES, Bootstrap, Measure, difference
from drive_leo.evaluation.cautions import different_frames_note
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.metrics import geometry
from drive_leo.evaluation.metrics.metric import Marker
from drive_leo.evaluation.metrics.registry import BUILT_IN, Metrics, chosen_metrics
from drive_leo.evaluation.metrics.verdicts import correct
from drive_leo.evaluation.printout import Block, as_text
from drive_leo.evaluation.result_files import Result
from drive_leo.evaluation.results import (
    Scores,
    better_note,
    decimals,
    extent,
    is_lower_better,
    main_metrics,
    metric_label,
    metrics_in,
)
from drive_leo.evaluation.scoring import Scoring, described_run, rows_by_kind
from drive_leo.storage.files import StrPath

FLIPS_SHOWN = 10


def _differences(marker: Marker, rows: Sequence[int], bootstrap: Bootstrap) -> Result:
    first, second = (marks.measures for marks in marker.marks)
    pairs: dict[str, tuple[Measure, Measure]] = {}
    values: Result = {}
    for name in filter(second.__contains__, first):
        a, b = first[name].of(rows), second[name].of(rows)
        if a.value is not None and b.value is not None:
            pairs[name] = a, b
            values[name] = {"a": a.value, "b": b.value, "difference": b.value - a.value}
    scene_ids = [marker.items[row].key[0] for row in rows]
    intervals = bootstrap.intervals(scene_ids, [difference(a, b) for a, b in pairs.values()])
    for name, interval in zip(pairs, intervals, strict=True):
        values[name]["low"], values[name]["high"] = interval or (None, None)
    return values


def _flipped(marker: Marker) -> dict[str, list[dict[str, Any]]]:
    flips: dict[str, list[dict[str, Any]]] = {"gained": [], "lost": []}
    verdicts = correct(marker, 0), correct(marker, 1)
    for item, a, b, was_right, is_right in zip(marker.items, *marker.runs, *verdicts, strict=True):
        if was_right != is_right:
            flips["gained" if is_right else "lost"].append(
                {
                    "segment_id": item.key[0],
                    "question_id": item.key[1],
                    "question": item.question,
                    "references": list(item.answers),
                    "a": a and a.answer,
                    "b": b and b.answer,
                }
            )
    return flips


@typed_call
def compare(
    a: StrPath,
    b: StrPath,
    references: StrPath | None = None,
    metrics: Metrics = None,
    *,
    judge: StrPath | Judge | None = None,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
    resamples: int = RESAMPLES,
    seed: int = 0,
    device: str = "auto",
    judge_prompt: StrPath | None = None,
    answer_column: str | None = None,
    reference_column: str | None = None,
) -> Result:
    """Under each metric's name: `a`, `b`, `difference` (B − A) and its 95% interval, `low` and `high`.

    `flipped` lists the questions that B `gained` and `lost`. The other arguments are those of `score`.
    """
    scoring = Scoring(
        None if metrics is None else chosen_metrics(metrics),
        judge,
        device,
        allow_missing,
        allow_duplicates,
        Bootstrap(resamples, seed),
        judge_prompt,
        answer_column,
        reference_column,
    )
    wanted, files, marker = marked = scoring.mark([a, b], references)
    result = _differences(marker, range(len(wanted.items)), scoring.bootstrap) | scoring.summary(marked)
    result["by_kind"] = {
        kind: {"questions": len(rows)} | _differences(marker, rows, scoring.bootstrap)
        for kind, rows in rows_by_kind(wanted.items).items()
    }
    result["flipped"] = _flipped(marker)
    result["runs"] = {}
    result["notes"] += different_frames_note({"A": files[0].record, "B": files[1].record}, wanted.items)
    for index, (side, marks) in enumerate(zip("ab", marker.marks, strict=True)):
        result["runs"][side] = described_run(marked, index)
        result["notes"] += [f"{side.upper()}: {note}" for note in marks.notes]
    return scoring.settle(_Comparison(result))


def _cells(scores: Mapping[str, Any], name: str, result: Result) -> list[str]:
    low, high, form = scores["low"], scores["high"], f".{max(2, decimals(name, result))}f"
    if low is None:
        interval = reading = ""
    else:
        interval = f"{low:+{form}} to {high:+{form}}"
        ahead = "B" if (low > 0) != is_lower_better(name, result) else "A"
        reading = f"{ahead} is {'lower, which is better' if is_lower_better(name, result) else 'higher'}"
        if low <= 0 <= high:
            reading = "within noise"
        elif result["runs"][ahead.lower()]["one_answer"] and BUILT_IN.get(name) not in geometry.METRICS:
            reading += ", but see the note"
    return [
        f"{scores['a']:{form}}",
        f"{scores['b']:{form}}",
        f"{scores['difference']:+{form}}",
        interval,
        reading,
    ]


def _blocks(result: Result, flips_shown: int) -> list[Block]:
    heads = ["A", "B", "B - A", "95% interval", ""]
    lines = [f"{side.upper()}: {run['predictions']}" for side, run in result["runs"].items()]
    blocks: list[Block] = ["\n".join([*lines, extent(result)])]
    rows = [[metric_label(name, result), *_cells(result[name], name, result)] for name in metrics_in(result)]
    blocks.append([["Metric", *heads], *rows])
    blocks.append("\n".join(filter(None, [better_note(result), *result["notes"]])))
    for main in main_metrics(result):
        kinds = result["by_kind"].items()
        if (
            len(rows := [[one_line(kind), *_cells(s[main], main, result)] for kind, s in kinds if main in s])
            > 1
        ):
            blocks.append([[f"{metric_label(main, result)} by kind", *heads], *rows])
    blocks.append(f"Verdicts: {result['verdicts']}.")
    for way, title in (("gained", "Wrong in A, right in B"), ("lost", "Right in A, wrong in B")):
        flips = result["flipped"][way]
        lines = [f"{title}: {len(flips):,}"]
        for flip in flips[:flips_shown]:
            lines.append(
                "  " + one_line(f"{flip['question']} ({flip['question_id']} in {flip['segment_id']})")
            )
            said = {"Reference": flip["references"][0], "A": flip["a"], "B": flip["b"]}
            lines += [
                f"    {who}: {'(no row)' if text is None else one_line(text)}" for who, text in said.items()
            ]
        if len(flips) > flips_shown:
            lines.append(f"  and {len(flips) - flips_shown:,} more; --flips N or --json lists them.")
        blocks.append("\n".join(lines))
    return blocks


def format_comparison(result: Result, flips_shown: int) -> str:
    return as_text(_blocks(result, flips_shown))


class _Comparison(Scores):
    def blocks(self) -> list[Block]:
        return _blocks(self, FLIPS_SHOWN)
