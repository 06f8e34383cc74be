"""Turn results into a page, a table in Markdown and LaTeX, and a CSV with a row a question."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.judge import Judge
from drive_leo.evaluation.report_page import render_page
from drive_leo.evaluation.results import Result, metrics_in, read_result
from drive_leo.evaluation.score_table import as_latex, as_markdown, score_table
from drive_leo.evaluation.scoring import Scoring
from drive_leo.files import StrPath, write_text
from drive_leo.predictions import write_spreadsheet
from drive_leo.progress import counted

FAILED_SCENES_SHOWN = 40
_TEXT_COLUMNS = ("segment_id", "question_id", "kind", "question", "answer")


def _is_scored(source: StrPath) -> bool:
    return Path(source).is_dir() or Path(source).suffix.lower() == ".json"


def _gather(
    sources: Sequence[StrPath | Result], references: StrPath | None, scoring: Scoring
) -> list[Result]:
    """Read what is scored already, and score the rest together."""
    kept = {
        i: s if isinstance(s, dict) else read_result(s)
        for i, s in enumerate(sources)
        if isinstance(s, dict) or _is_scored(s)
    }
    unscored = {i: s for i, s in enumerate(sources) if not isinstance(s, dict) and i not in kept}
    if unscored:
        fresh = scoring.results(list(unscored.values()), references)
        scoring.settle(fresh[0])
        kept.update(zip(unscored, fresh, strict=True))
    elif references is not None or scoring != Scoring(device=scoring.device):
        raise DriveLeoError("These results are scored already; give their predictions to score them anew.")
    return [kept[index] for index in range(len(sources))]


def _named(results: Sequence[Result], names: Sequence[str] | None) -> list[Result]:
    if names and len(names) != len(results):
        raise DriveLeoError(
            f"Got {counted(len(names), 'name')} for {counted(len(results), 'result')}; "
            "give a --name for each."
        )
    chosen = list(names or (result["name"] for result in results))
    uses = Counter(chosen)
    return [
        result | {"name": name if uses[name] == 1 else f"{name} ({place})"}
        for place, (result, name) in enumerate(zip(results, chosen, strict=True), 1)
    ]


def _write_questions(path: Path, results: Sequence[Result]) -> None:
    firsts = [result["rows"][0] for result in results]
    # The judge's own column would repeat `correct`, without saying which judge it was.
    values = [name for name in metrics_in(*firsts) if name != "lingo_judge"]
    values += ["judge_probability"] * any("judge_probability" in row for row in firsts)
    rows = (
        [
            result["name"],
            *(row[column] for column in _TEXT_COLUMNS),
            " | ".join(row["references"]),
            int(row["correct"]),
            result["verdicts"] if result["judge"] else "choice rule",
            *(None if row.get(name) is None else round(row[name], 4) for name in values),
        ]
        for result in results
        for row in result["rows"]
    )
    write_spreadsheet(path, ["model", *_TEXT_COLUMNS, "references", "correct", "verdict_by", *values], rows)


def report(
    results: StrPath | Result | Sequence[StrPath | Result],
    out: StrPath = "report.html",
    *,
    names: Sequence[str] | None = None,
    failures: int = FAILED_SCENES_SHOWN,
    references: StrPath | None = None,
    metrics: str | Iterable[str] | None = None,
    judge: StrPath | Judge | None = None,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
    device: str = "auto",
) -> list[Path]:
    """Write the page to `out`, a .html file or a folder, with the other three files beside it.

    A result is what `score` returns or saves, a folder of `evaluate`, or a predictions file, which is
    scored with the arguments from `references` on. Returns the page, Markdown, LaTeX and CSV paths.
    """
    sources = [results] if isinstance(results, str | os.PathLike | dict) else list(results)
    if not sources:
        raise DriveLeoError("There is nothing to report; give a result or a predictions file.")
    page = Path(out) if Path(out).suffix.lower() in (".html", ".htm") else Path(out) / "report.html"
    scoring = Scoring(metrics, judge, device, allow_missing, allow_duplicates)
    gathered = _named(_gather(sources, references, scoring), names)
    table = score_table(gathered)
    markdown, latex, questions = (
        page.with_suffix(end) for end in (".table.md", ".table.tex", ".questions.csv")
    )
    write_text(page, render_page(gathered, table, failures))
    write_text(markdown, as_markdown(table))
    write_text(latex, as_latex(table))
    _write_questions(questions, gathered)
    return [page, markdown, latex, questions]
