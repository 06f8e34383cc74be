"""A result in words: its labels, and its form for a terminal or a notebook."""

from collections.abc import Mapping
from typing import Any

from drive_leo.evaluation.metrics.registry import JUDGE, METRICS, PROBES
from drive_leo.evaluation.printout import Block, as_html, as_text, one_line
from drive_leo.evaluation.result_files import Result
from drive_leo.progress import counted

MODEL_LABELLED = "against model-labelled answers"
_BULKY = ("rows", "frames", "statistics")


def without_rows(result: Result) -> Result:
    return {key: value for key, value in result.items() if key not in _BULKY}


def metrics_in(*results: Mapping[str, Any]) -> list[str]:
    return [name for name in METRICS | PROBES if any(name in result for result in results)]


def metric_label(name: str, result: Result) -> str:
    if name == JUDGE and result["judge"] and not result["judge"]["is_lingo_judge"]:
        return "Judge (not Lingo-Judge)"
    return (METRICS | PROBES)[name]


def judge_note(judge: Mapping[str, Any]) -> str:
    return f"The judge {judge['name']} is not Lingo-Judge: don't compare it with published scores."


def labelled_note(count: int) -> str:
    return f"Questions scored {MODEL_LABELLED}, which may be wrong themselves: {count:,}."


def verdict_metric(*results: Mapping[str, Any]) -> str | None:
    """The metric that best says how often all of these results are right."""
    return next((name for name in (JUDGE, "choice", *METRICS) if all(name in r for r in results)), None)


def with_interval(scores: Mapping[str, Any], name: str) -> str:
    bounds = scores["intervals"][name]
    return f"{scores[name]:.1f}" + (f" [{bounds['low']:.1f}, {bounds['high']:.1f}]" if bounds else "")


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
        interval = f"{bounds['low']:.2f} to {bounds['high']:.2f}" if bounds else ""
        rows.append((metric_label(name, result), f"{result[name]:.2f}", interval))
    title = f"{one_line(result['name'])}: {extent(result)}"
    if result["cut_short"] is not None:
        title += f"; {counted(result['cut_short'], 'answer')} cut short"
    blocks: list[Block] = [title, rows]
    if (main := verdict_metric(result)) and len(result["by_kind"]) > 1:
        kinds = [
            (
                one_line(kind),
                f"{scores['questions']:,}",
                with_interval(scores, main) if main in scores else "",
            )
            for kind, scores in result["by_kind"].items()
        ]
        blocks.append([("Kind", "Questions", metric_label(main, result)), *kinds])
    notes = [*result["notes"], *([f"CRA's verdicts: {result['verdicts']}."] if "cra" in result else [])]
    return [*blocks, "\n".join(notes)]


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
