"""A result in words: its labels, and its form for a terminal or a notebook."""

from collections.abc import Mapping
from typing import Any

from drive_leo.errors import one_line
from drive_leo.evaluation.benchmarks.lingoqa import JUDGE
from drive_leo.evaluation.metrics.registry import BUILT_IN, in_order
from drive_leo.evaluation.printout import Block, as_html, as_text
from drive_leo.evaluation.result_files import Result
from drive_leo.progress import counted

MODEL_LABELLED = "against model-labelled answers"
_BULKY = ("rows", "frames", "statistics")


def without_rows(result: Result) -> Result:
    return {key: value for key, value in result.items() if key not in _BULKY}


def metrics_in(*results: Mapping[str, Any]) -> list[str]:
    return in_order(name for result in results for name in result["metrics"] if name in result)


def metric_label(name: str, result: Mapping[str, Any]) -> str:
    if name == JUDGE and result["judge"] and not result["judge"]["is_lingo_judge"]:
        return "Judge (not Lingo-Judge)"
    return one_line(result["metrics"][name]["label"])


def is_lower_better(name: str, result: Mapping[str, Any]) -> bool:
    return bool(result["metrics"][name]["lower_is_better"])


def decimals(name: str, result: Mapping[str, Any]) -> int:
    """For a table. Scores that are not out of 100 need more."""
    described = result["metrics"][name]
    return 1 if described["scale"] == 100 else 3 if "source" in described else 2


def better_note(*results: Mapping[str, Any]) -> str:
    """Names the metrics in which lower is better, but for those that only go beside another."""
    lower = {name: r for r in results for name in metrics_in(r) if is_lower_better(name, r)}
    parts = {part for name in lower if name in BUILT_IN for part in BUILT_IN[name].beside}
    labels = [metric_label(name, lower[name]) for name in lower if name not in parts]
    return f"Lower is better in {', '.join(labels)}{', and in its parts' * bool(parts)}." * bool(labels)


def judge_note(judge: Mapping[str, Any]) -> str:
    return f"The judge {judge['name']} is not Lingo-Judge: don't compare it with published scores."


def labelled_note(count: int) -> str:
    return f"Questions scored {MODEL_LABELLED}, which may be wrong themselves: {count:,}."


def main_metrics(*results: Mapping[str, Any]) -> list[str]:
    """The best measure of words that all of these results have, those of the other kinds, and the user's."""
    shared = [name for name in metrics_in(*results) if all(name in result for result in results)]
    on_words = [name for name in (JUDGE, "choice") if name in shared][:1]
    others = [name for name in shared if name in ("number", "box", "l2") or name not in BUILT_IN]
    return [*on_words, *others] or shared[:1]


def _with_interval(scores: Mapping[str, Any], name: str, places: int) -> str:
    if name not in scores:
        return ""
    bounds = scores["intervals"][name]
    return estimate_text(scores[name], bounds and bounds["low"], bounds and bounds["high"], f".{places}f")


def estimate_text(value: float, low: float | None, high: float | None, form: str) -> str:
    return f"{value:{form}}" + ("" if low is None else f" [{low:{form}}, {high:{form}}]")


def extent(result: Mapping[str, Any]) -> str:
    """What was scored, and whether a model wrote the references."""
    size = f"{counted(result['questions'], 'question')} on {counted(result['scenes'], 'scene')}"
    if not (labelled := result["model_labelled"]):
        return size
    return f"{size}, {'' if labelled == result['questions'] else f'{labelled:,} of them '}{MODEL_LABELLED}"


def _blocks(result: Result) -> list[Block]:
    rows = [("Metric", "Score", "95% interval")]
    for name in metrics_in(result):
        bounds = result["intervals"][name]
        form = f".{max(2, decimals(name, result))}f"
        interval = f"{bounds['low']:{form}} to {bounds['high']:{form}}" if bounds else ""
        rows.append((metric_label(name, result), f"{result[name]:{form}}", interval))
    title = f"{one_line(result['name'])}: {extent(result)}"
    if result["cut_short"] is not None:
        title += f"; {counted(result['cut_short'], 'answer')} cut short"
    blocks: list[Block] = [title, rows if len(rows) > 1 else ""]
    if (main := main_metrics(result)) and len(result["by_kind"]) > 1:
        kinds = [
            (
                one_line(kind),
                f"{scores['questions']:,}",
                *(_with_interval(scores, name, decimals(name, result)) for name in main),
            )
            for kind, scores in result["by_kind"].items()
        ]
        blocks.append([("Kind", "Questions", *(metric_label(name, result) for name in main)), *kinds])
    notes = [
        better_note(result),
        *result["notes"],
        f"CRA's verdicts: {result['verdicts']}." * ("cra" in result),
    ]
    return [*blocks, "\n".join(filter(None, notes))]


def format_result(result: Result) -> str:
    return as_text(_blocks(result))


class Scores(dict[str, Any]):
    """A result, which is a dict that a notebook shows as tables."""

    def blocks(self) -> list[Block]:
        return _blocks(self)

    def _repr_html_(self) -> str:
        return as_html(self.blocks())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(as_text(self.blocks()))
