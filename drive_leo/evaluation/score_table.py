"""The table of results beside the published ones, and its Markdown and LaTeX forms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from drive_leo.evaluation.metrics import JUDGE, METRICS
from drive_leo.evaluation.results import Result, metric_label, metrics_in, one_line

# Table 8 of the Leo paper: frames, Lingo-Judge, BLEU, METEOR and CIDEr on LingoQA's evaluation set.
# It does not say which METEOR each row used. NLTK's runs about twice COCO's, so the size suggests which.
PUBLISHED = (
    ("BLIP-2", 1, 52.20, 13.00, 17.40, 60.10, "meteor"),
    ("LLaVA-1.5", 5, 51.00, 10.62, 29.44, 48.18, "meteor_nltk"),
    ("InternVL", 5, 58.00, 13.53, 34.27, 67.17, "meteor_nltk"),
    ("LingoQA", 3, 59.80, 14.61, 18.44, 62.61, "meteor"),
    ("LingoQA", 5, 60.80, 15.00, 18.56, 65.62, "meteor"),
    ("Leo", 2, 61.00, 14.91, 35.44, 69.72, "meteor_nltk"),
)
PUBLISHED_TITLE = "Published, on LingoQA's evaluation set"
_LINGOQA_SIZE = (500, 100)
_PUBLISHED_METRICS = (JUDGE, "bleu", "meteor", "meteor_nltk", "cider")
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
} | {character: f"\\{character}" for character in "&%$#_{}"}


@dataclass(frozen=True)
class Cell:
    """`aside` is a measured score's interval, or says that a published score's variant is presumed."""

    value: str = ""
    aside: str = ""


@dataclass(frozen=True)
class ScoreTable:
    columns: list[str]
    measured: list[tuple[str, list[Cell]]]
    published: list[tuple[str, list[Cell]]]
    notes: list[str]


def _frames_shown(result: Result) -> str:
    if not result["run"]:
        return ""
    control = result["run"]["method"]["control"]
    frames = result["run"]["model"]["prompt"]["frames"]
    count = len(frames) if isinstance(frames, list) else frames
    return str({"blind": 0, "last-frame": 1}.get(control, count))


def _measured(result: Result, name: str) -> Cell:
    bounds = result["intervals"][name]
    digits = 2 if name == "visual_contribution" else 1
    aside = f"[{bounds['low']:.{digits}f}, {bounds['high']:.{digits}f}]" if bounds else ""
    return Cell(f"{result[name]:.{digits}f}", aside)


def _notes(results: Sequence[Result]) -> list[str]:
    notes = ["Brackets hold 95% intervals, from a bootstrap over scenes."]
    if len({result["references"]["fingerprint"] for result in results}) > 1:
        notes.append("These results were scored on different questions, so their rows cannot be compared.")
    if any((result["questions"], result["scenes"]) != _LINGOQA_SIZE for result in results):
        notes.append(
            "The measured rows are not from LingoQA's evaluation set: the published ones give scale only."
        )
    notes.append(
        "Published rows are from Table 8 of the Leo paper, which does not name its METEOR; "
        "each stands under the variant presumed from its size."
    )
    return notes


def score_table(results: Sequence[Result]) -> ScoreTable:
    # Columns go by label, so that another judge's scores never share one with Lingo-Judge's.
    scores = [{metric_label(name, r): _measured(r, name) for name in metrics_in(r)} for r in results]
    labels = []
    for name in metrics_in(*results, dict.fromkeys(_PUBLISHED_METRICS)):
        labels += [metric_label(name, result) for result in results if name in result]
        labels += [METRICS[name]] if name in _PUBLISHED_METRICS else []
    labels = list(dict.fromkeys(labels))

    def row(frames: str, cells: dict[str, Cell]) -> list[Cell]:
        return [Cell(frames), *(cells.get(label, Cell()) for label in labels)]

    published = []
    for model, frames, judge, bleu, meteor, cider, variant in PUBLISHED:
        values = {JUDGE: judge, "bleu": bleu, variant: meteor, "cider": cider}
        cells = {
            METRICS[n]: Cell(f"{v:.2f}", "(presumed)" if n == variant else "") for n, v in values.items()
        }
        published.append((model, row(str(frames), cells)))
    measured = [(r["name"], row(_frames_shown(r), cells)) for r, cells in zip(results, scores, strict=True)]
    return ScoreTable(["Model", "Frames", *labels], measured, published, _notes(results))


def as_markdown(table: ScoreTable) -> str:
    def line(name: str, cells: Sequence[Cell]) -> str:
        plain = re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", one_line(name))
        return "| " + " | ".join([plain, *(f"{cell.value} {cell.aside}".strip() for cell in cells)]) + " |"

    width = len(table.columns)
    lines = ["| " + " | ".join(table.columns) + " |", "|---|" + "---:|" * (width - 1)]
    lines += [line(*row) for row in table.measured]
    lines.append(f"| *{PUBLISHED_TITLE}* |" + " |" * (width - 1))
    lines += [line(*row) for row in table.published]
    return "\n".join([*lines, "", " ".join(table.notes), ""])


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in one_line(text))


def as_latex(table: ScoreTable) -> str:
    def line(name: str, cells: Sequence[Cell]) -> str:
        texts = (cell.value + (rf" {{\scriptsize {cell.aside}}}" if cell.aside else "") for cell in cells)
        return " & ".join([_escaped(name), *texts]) + r" \\"

    width = len(table.columns)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table*}",
        rf"\caption{{{_escaped(' '.join(table.notes))}}}",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}",
        r"\toprule",
        " & ".join(map(_escaped, table.columns)) + r" \\",
        r"\midrule",
        *(line(*row) for row in table.measured),
        r"\midrule",
        rf"\multicolumn{{{width}}}{{l}}{{\emph{{{PUBLISHED_TITLE}}}}} \\",
        *(line(*row) for row in table.published),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
