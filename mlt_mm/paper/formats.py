"""Formatting a table as Markdown, CSV or LaTeX, with all of its text escaped."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from ..utils.markdown import escape_markdown, escape_unprintable

# tabulate's own LaTeX escapes omit `[`, `*`, `|` and the symbols in the last line.
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # otherwise the preceding `\\` parses them as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"×": r"$\times$", "±": r"$\pm$", "²": "$^2$"}
)


@dataclass(frozen=True)
class TextTable:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def format_markdown(table: TextTable) -> str:
    grid = _format_grid(table, "pipe", escape_markdown)
    notes = "\n".join(f"- {escape_markdown(note)}" for note in table.notes)
    return "\n\n".join(filter(None, [f"### {escape_markdown(table.title)}", grid, notes])) + "\n"


def format_csv(table: TextTable) -> str:
    rows = [[table.title], table.header, *table.rows, *([note] for note in table.notes)]
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_escape_csv, row) for row in rows)
    return output.getvalue()


def format_latex(table: TextTable) -> str:
    """Return a `table` environment that shrinks to the line width, for which it needs graphicx."""
    lines = [
        r"\begin{table}",
        rf"\caption{{{_escape_latex(table.title)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        _format_grid(table, "latex_raw", _escape_latex) + "}",
        *(rf"\par{{\footnotesize {_escape_latex(note)}}}" for note in table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _format_grid(table: TextTable, table_format: str, escape: Callable[[str], str]) -> str:
    return tabulate(
        [list(map(escape, row)) for row in table.rows],
        headers=list(map(escape, table.header)),
        tablefmt=table_format,
        colalign=["left", *["right"] * (len(table.header) - 1)],
        disable_numparse=True,  # keeps the digits, such as the trailing zero of "79.0"
    )


def _escape_csv(text: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return re.sub(r"^(?= *[=+@-])", "'", escape_unprintable(text))


def _escape_latex(text: str) -> str:
    return escape_unprintable(text).translate(_LATEX_ESCAPES)


FORMATTERS: dict[str, Callable[[TextTable], str]] = {
    "markdown": format_markdown,
    "csv": format_csv,
    "latex": format_latex,
}
