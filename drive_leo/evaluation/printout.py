"""Lines and tables, as text for a terminal and as HTML for a notebook."""

from collections.abc import Sequence
from html import escape

Table = Sequence[Sequence[str]]
"""Its first row is the header."""

Block = str | Table


def aligned(rows: Table) -> list[str]:
    """Columns of text, the first to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    ]


def as_text(blocks: Sequence[Block]) -> str:
    return "\n\n".join(b if isinstance(b, str) else "\n".join(aligned(b)) for b in blocks if b)


def _html(block: Block) -> str:
    if isinstance(block, str):
        return f'<p style="white-space: pre-wrap">{escape(block)}</p>'

    def line(tag: str, row: Sequence[str]) -> str:
        sides = ["left", *["right"] * (len(row) - 1)]
        cells = (
            f'<{tag} style="text-align: {s}">{escape(c)}</{tag}>' for s, c in zip(sides, row, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in block[1:])
    return f'<table style="margin-left: 0"><thead>{line("th", block[0])}</thead><tbody>{body}</tbody></table>'


def as_html(blocks: Sequence[Block]) -> str:
    # The classes keep a notebook from taking text between dollar signs for mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(_html(b) for b in blocks if b)}</div>'
