"""A table of scores, and its Markdown, LaTeX and CSV forms."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from drive_leo.errors import one_line
from drive_leo.evaluation.benchmarks.lingoqa import PUBLISHED_TITLE
from drive_leo.predictions import write_spreadsheet
from drive_leo.storage.files import StrPath

DIFFERENCES_TITLE = "Paired differences"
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
    "−": "$-$",
} | {character: f"\\{character}" for character in "&%$#_{}"}


@dataclass(frozen=True)
class Cell:
    """`aside` is a measured score's interval, or says that a published score's variant is presumed.

    `numbers` holds a measured value and its interval's ends, unrounded.
    """

    value: str = ""
    aside: str = ""
    best: bool = False
    numbers: tuple[float, ...] = ()


Row = tuple[str, list[Cell]]


@dataclass(frozen=True)
class ScoreTable:
    columns: list[str]
    measured: list[Row]
    published: list[Row]
    notes: list[str]
    differences: list[Row]

    @property
    def sections(self) -> list[tuple[str, list[Row]]]:
        """The groups of rows that have any, under their titles. The first has none."""
        titled = (
            ("", self.measured),
            (DIFFERENCES_TITLE, self.differences),
            (PUBLISHED_TITLE, self.published),
        )
        return [(title, rows) for title, rows in titled if rows]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", one_line(text))


def as_markdown(table: ScoreTable) -> str:
    def line(texts: Iterable[str]) -> str:
        return f"| {' | '.join(texts)} |"

    width = len(table.columns)
    lines = [line(map(_markdown_text, table.columns)), "|---|" + "---:|" * (width - 1)]
    for title, rows in table.sections:
        lines += [f"| *{title}* |" + " |" * (width - 1)] * bool(title)
        for name, cells in rows:
            texts = (f"{f'**{c.value}**' if c.best else c.value} {c.aside}".strip() for c in cells)
            lines.append(line([_markdown_text(name), *texts]))
    return "\n".join([*lines, "", _markdown_text(" ".join(table.notes)), ""])


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in one_line(text))


def _latex_cell(cell: Cell) -> str:
    value = rf"\textbf{{{cell.value}}}" if cell.best else cell.value
    text = value + (rf" {{\scriptsize {cell.aside}}}" if cell.aside else "")
    return text.replace("-", "$-$") if cell.numbers else text


def as_latex(table: ScoreTable) -> str:
    width = len(table.columns)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_escaped(' '.join(table.notes))}}}",
        # A table is made narrower to fit, and never wider.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}",
        r"\toprule",
        " & ".join(map(_escaped, table.columns)) + r" \\",
    ]
    for title, rows in table.sections:
        lines.append(r"\midrule")
        lines += [rf"\multicolumn{{{width}}}{{l}}{{\emph{{{title}}}}} \\"] * bool(title)
        lines += [" & ".join([_escaped(name), *map(_latex_cell, cells)]) + r" \\" for name, cells in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table*}", ""])


def write_csv(path: StrPath, table: ScoreTable) -> None:
    """The same rows as numbers: a score has its interval's ends beside it, and `Best in` stands for bold."""
    scores = {place for _, cells in table.measured for place, cell in enumerate(cells) if cell.numbers}
    heads = table.columns[1:]
    header = [
        f"{head}{end}"
        for place, head in enumerate(heads)
        for end in ("", " low", " high")[: 3 if place in scores else 1]
    ]

    def values(place: int, cell: Cell) -> list[object]:
        plain = json.loads(cell.value) if cell.value[:1].isdigit() else cell.value
        numbers: list[object] = [round(number, 4) for number in cell.numbers] or [plain]
        return [*numbers, "", ""][: 3 if place in scores else 1]

    kinds = (("measured", table.measured), ("difference", table.differences), ("published", table.published))
    rows = (
        [
            name,
            kind,
            *(value for place, cell in enumerate(cells) for value in values(place, cell)),
            "; ".join(head for head, cell in zip(heads, cells, strict=True) if cell.best),
            " ".join(table.notes) if cells is table.measured[0][1] else "",
        ]
        for kind, section in kinds
        for name, cells in section
    )
    write_spreadsheet(path, ["Model", "Row", *header, "Best in", "Notes"], rows)
