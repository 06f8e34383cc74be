"""A result as a file, and as text for the terminal."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.metrics import JUDGE, METRICS, PROBES
from drive_leo.files import StrPath, check_version, read_json, write_json
from drive_leo.progress import counted

RESULT_FORMAT_VERSION = 1
RESULT_FILE = "result.json"
_BULKY = ("rows", "frames")
_REQUIRED = {"version", "name", "intervals", "by_kind", "references", "judge", "verdicts", "run", *_BULKY}

Result = dict[str, Any]


def _is_result(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= _REQUIRED


def check_result_path(path: StrPath) -> None:
    """Refuse, before any work, to write a result over something else."""
    if Path(path).suffix.lower() != ".json" or (Path(path).exists() and not _is_result(read_json(path))):
        raise DriveLeoError(f"--out {path} must be a new .json file or an earlier result; give another name.")


def write_result(path: StrPath, result: Result) -> None:
    write_json(path, result)


def read_result(path: StrPath) -> Result:
    """From a file that `score --out` wrote, or from the folder of `evaluate`."""
    path = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    result: Result = read_json(path)
    if isinstance(result, dict) and "version" in result:
        check_version(result["version"], RESULT_FORMAT_VERSION, path)
    if not _is_result(result):
        raise DriveLeoError(f"{path} is not a whole result; write one with `drive-leo score --out`.")
    return result


def without_rows(result: Result) -> Result:
    return {key: value for key, value in result.items() if key not in _BULKY}


def metrics_in(*results: Mapping[str, Any]) -> list[str]:
    return [name for name in METRICS | PROBES if any(name in result for result in results)]


def metric_label(name: str, result: Result) -> str:
    if name == JUDGE and result["judge"] and not result["judge"]["is_lingo_judge"]:
        return "Judge (not Lingo-Judge)"
    return (METRICS | PROBES)[name]


def verdict_metric(*results: Mapping[str, Any]) -> str | None:
    """The metric that best says how often all of these results are right."""
    return next((name for name in (JUDGE, "choice", *METRICS) if all(name in r for r in results)), None)


def with_interval(scores: Mapping[str, Any], name: str) -> str:
    bounds = scores["intervals"][name]
    return f"{scores[name]:.1f}" + (f" [{bounds['low']:.1f}, {bounds['high']:.1f}]" if bounds else "")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns of text, the first to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    ]


def extent(result: Mapping[str, Any]) -> str:
    return f"{counted(result['questions'], 'question')} on {counted(result['scenes'], 'scene')}"


def one_line(text: str) -> str:
    """Users' text without the line breaks and escape codes that a terminal would act on."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def format_result(result: Result) -> str:
    rows = [("Metric", "Score", "95% interval")]
    for name in metrics_in(result):
        bounds = result["intervals"][name]
        interval = f"{bounds['low']:.2f} to {bounds['high']:.2f}" if bounds else ""
        rows.append((metric_label(name, result), f"{result[name]:.2f}", interval))
    lines = [f"{result['name']}: {extent(result)}", ""]
    lines += aligned(rows)
    if (main := verdict_metric(result)) and len(result["by_kind"]) > 1:
        kinds = [
            (
                one_line(kind),
                f"{scores['questions']:,}",
                with_interval(scores, main) if main in scores else "",
            )
            for kind, scores in result["by_kind"].items()
        ]
        lines += ["", *aligned([("Kind", "Questions", metric_label(main, result)), *kinds])]
    notes = [*result["notes"], *([f"CRA's verdicts: {result['verdicts']}."] if "cra" in result else [])]
    return "\n".join([*lines, "", *notes]).rstrip()
