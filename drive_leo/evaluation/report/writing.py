"""Turn results into a page, a table in Markdown, LaTeX and CSV, and a CSV with a row a question."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.benchmarks.lingoqa import JUDGE
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.metrics.metric import Metric
from drive_leo.evaluation.metrics.registry import BUILT_IN, Metrics, chosen_metrics
from drive_leo.evaluation.report.page import render_page
from drive_leo.evaluation.report.score_table import score_table
from drive_leo.evaluation.report.table_forms import as_latex, as_markdown, write_csv
from drive_leo.evaluation.result_files import RESULT_FILE, Result, is_result_file, is_whole, read_result
from drive_leo.evaluation.results import metrics_in
from drive_leo.evaluation.scoring import Scoring
from drive_leo.predictions import write_spreadsheet
from drive_leo.progress import counted, notify
from drive_leo.reasoning import final_answer
from drive_leo.storage.files import StrPath, write_text
from drive_leo.storage.outputs import Claim, claim

FAILED_SCENES_SHOWN = 40
PAGE = "report.html"
_BESIDE_PAGE = (".table.md", ".table.tex", ".table.csv", ".questions.csv")
_TEXT_COLUMNS = ("segment_id", "question_id", "kind", "question", "answer")


def report_names(page: str = PAGE) -> list[str]:
    return [page, *(Path(page).stem + ending for ending in _BESIDE_PAGE)]


def _stored(source: StrPath | Result) -> Result | None:
    if isinstance(source, dict):
        if not (is_whole(source) and "metrics" in source):
            raise DriveLeoError("A dict to report must be what score() or evaluate() returned, whole.")
        return source
    if not ((Path(source) / RESULT_FILE).is_file() or is_result_file(source)):
        return None
    result = read_result(source)
    texts = (text for row in result["rows"] for text in (row["answer"] or "", *row["references"]))
    if result["version"] == 1 and any(final_answer(text) != text for text in texts):
        notify(f"{source} is from a release that graded reasoning as the answer, so it is scored anew.")
        return None
    return result


def _has(result: Result, metric: Metric) -> bool:
    """A function that has no file cannot be known again."""
    known = metric.source is None or "digest" in metric.source
    return known and metric.name in result and result["metrics"].get(metric.name) == metric.describe()


def _gather(
    sources: Sequence[StrPath | Result], references: StrPath | None, scoring: Scoring
) -> list[Result]:
    """Take what is scored already unless it lacks what was asked for, and score the rest together."""
    wanted = [] if scoring.metrics is None else chosen_metrics(scoring.metrics)
    anew = references is not None or scoring.names_a_judge
    kept = {
        place: result
        for place, result in enumerate(map(_stored, sources))
        if result and not anew and all(_has(result, metric) for metric in wanted)
    }
    unscored = {place: source for place, source in enumerate(sources) if place not in kept}
    paths = [source for source in unscored.values() if not isinstance(source, dict)]
    if len(paths) < len(unscored):
        raise DriveLeoError("These results are scored already; give their files to score them anew.")
    if paths:
        beside = [source for place in kept if not isinstance(source := sources[place], dict)]
        fresh = scoring.results(paths, references, beside[:1])
        scoring.settle(fresh[0])
        kept.update(zip(unscored, fresh, strict=True))
    return [kept[place] for place in range(len(sources))]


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
    every = [row for result in results for row in result["rows"]]
    # The judge's own column would repeat `correct`, without saying which judge it was.
    values = [n for n in metrics_in(*results) if n != JUDGE and any(n in r["rows"][0] for r in results)]
    grades = {name for name in values if name in BUILT_IN and BUILT_IN[name].graded}
    values += [n for n in ("judge_probability", "unreadable", "cut_short") if any(n in row for row in every)]
    labelled = ["references_by"] * any(result["model_labelled"] for result in results)
    graded = ["graded_by"] * bool(grades)
    rows = (
        [
            result["name"],
            *(row[column] for column in _TEXT_COLUMNS),
            " | ".join(row["references"]),
            int(row["correct"]),
            result["verdicts"] if JUDGE in result else "choice rule",
            *(None if row.get(name) is None else round(row[name], 4) for name in values),
            *("model-labelled" if row.get("source") == "model" else "" for _ in labelled),
            *(
                f"{result['judge']['name']} (not Lingo-Judge)" if result.keys() & grades else ""
                for _ in graded
            ),
        ]
        for result in results
        for row in result["rows"]
    )
    header = ["model", *_TEXT_COLUMNS, "references", "correct", "verdict_by", *values, *labelled, *graded]
    write_spreadsheet(path, header, rows)


def write_report(
    outputs: Claim,
    results: Sequence[Result],
    page: str = PAGE,
    failures: int = FAILED_SCENES_SHOWN,
    columns: str | Iterable[str] | None = None,
    baseline: str | None = None,
) -> None:
    table = score_table(results, columns, baseline)
    html, markdown, latex, numbers, questions = map(outputs.path, report_names(page))
    write_text(html, render_page(results, table, failures, baseline))
    write_text(markdown, as_markdown(table))
    write_text(latex, as_latex(table))
    write_csv(numbers, table)
    _write_questions(questions, results)


@typed_call
def report(
    results: StrPath | Result | Sequence[StrPath | Result],
    out: StrPath = PAGE,
    *,
    names: Sequence[str] | None = None,
    failures: int = FAILED_SCENES_SHOWN,
    references: StrPath | None = None,
    metrics: Metrics = None,
    judge: StrPath | Judge | None = None,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
    device: str = "auto",
    judge_prompt: StrPath | None = None,
    answer_column: str | None = None,
    columns: str | Iterable[str] | None = None,
    baseline: str | None = None,
    reference_column: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write the page to `out`, a .html file or a folder, with the tables beside it.

    A result is what `score` returns or saves, a folder of `evaluate`, or a predictions file, which is
    scored as `score` would. `columns` picks the table's, and `baseline` names the result that the others
    are paired with. Returns the paths of the page, of the table in Markdown, LaTeX and CSV, and of the
    CSV of questions.
    """
    sources = [results] if isinstance(results, str | os.PathLike | dict) else list(results)
    if not sources:
        raise DriveLeoError("There is nothing to report; give a result or a predictions file.")
    if failures < 0:
        raise DriveLeoError(f"failures is {failures}; give 0 or more.")
    page = Path(out) if Path(out).suffix.lower() in (".html", ".htm") else Path(out) / PAGE
    scoring = Scoring(
        None if metrics is None else chosen_metrics(metrics),
        judge,
        device,
        allow_missing,
        allow_duplicates,
        judge_prompt=judge_prompt,
        answer_column=answer_column,
        reference_column=reference_column,
    )
    inputs = [each for each in (*sources, references) if each and not isinstance(each, dict)]
    inputs += [each["predictions"] for each in sources if isinstance(each, dict) and "predictions" in each]
    written = report_names(page.name)
    with claim(page.parent, "report", names=written, inputs=inputs, overwrite=overwrite) as outputs:
        gathered = _named(_gather(sources, references, scoring), names)
        write_report(outputs, gathered, page.name, failures, columns, baseline)
    return [page.parent / name for name in written]
