"""Whether one run beats another: a paired bootstrap over scenes, and the questions that flipped."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from drive_leo.evaluation.bootstrap import RESAMPLES, Bootstrap, Measure, difference
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.metrics.registry import Marker
from drive_leo.evaluation.printout import Block, as_text, one_line
from drive_leo.evaluation.result_files import Result
from drive_leo.evaluation.results import Scores, extent, metric_label, metrics_in, verdict_metric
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
    verdicts = (marks.correct for marks in marker.marks)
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


def compare(
    a: StrPath,
    b: StrPath,
    references: StrPath | None = None,
    metrics: str | Iterable[str] | None = None,
    *,
    judge: StrPath | Judge | None = None,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
    resamples: int = RESAMPLES,
    seed: int = 0,
    device: str = "auto",
    judge_prompt: StrPath | None = None,
    answer_column: str | None = None,
) -> Result:
    """Under each metric's name: `a`, `b`, `difference` (B − A) and its 95% interval, `low` and `high`.

    `flipped` lists the questions that B `gained` and `lost`. The other arguments are those of `score`.
    """
    bootstrap = Bootstrap(resamples, seed)
    scoring = Scoring(
        metrics, judge, device, allow_missing, allow_duplicates, bootstrap, judge_prompt, answer_column
    )
    wanted, marker = scoring.mark([a, b], references)
    result = _differences(marker, range(len(wanted.items)), scoring.bootstrap) | scoring.summary(
        wanted, marker
    )
    result["by_kind"] = {
        kind: {"questions": len(rows)} | _differences(marker, rows, scoring.bootstrap)
        for kind, rows in rows_by_kind(wanted.items).items()
    }
    result["flipped"] = _flipped(marker)
    result["runs"] = {}
    for index, (side, marks) in enumerate(zip("ab", marker.marks, strict=True)):
        result["runs"][side] = described_run(marker, index)
        result["notes"] += [f"{side.upper()}: {note}" for note in marks.notes]
    return scoring.settle(_Comparison(result))


def _cells(scores: Mapping[str, Any]) -> list[str]:
    low, high = scores["low"], scores["high"]
    if low is None:
        interval = reading = ""
    else:
        interval = f"{low:+.2f} to {high:+.2f}"
        reading = "B is higher" if low > 0 else "A is higher" if high < 0 else "within noise"
    return [f"{scores['a']:.2f}", f"{scores['b']:.2f}", f"{scores['difference']:+.2f}", interval, reading]


def _blocks(result: Result, flips_shown: int) -> list[Block]:
    heads = ["A", "B", "B - A", "95% interval", ""]
    lines = [f"{side.upper()}: {run['predictions']}" for side, run in result["runs"].items()]
    blocks: list[Block] = ["\n".join([*lines, extent(result)])]
    rows = [[metric_label(name, result), *_cells(result[name])] for name in metrics_in(result)]
    blocks.append([["Metric", *heads], *rows])
    if (main := verdict_metric(result)) and len(result["by_kind"]) > 1:
        rows = [[one_line(kind), *_cells(s[main])] for kind, s in result["by_kind"].items() if main in s]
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
    return [*blocks, "\n".join(result["notes"])]


def format_comparison(result: Result, flips_shown: int) -> str:
    return as_text(_blocks(result, flips_shown))


class _Comparison(Scores):
    def blocks(self) -> list[Block]:
        return _blocks(self, FLIPS_SHOWN)
