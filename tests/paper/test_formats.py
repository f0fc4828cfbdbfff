"""Escaping in the Markdown, CSV and LaTeX tables."""

import csv

from mlt_mm.paper.formats import TextTable, format_csv, format_latex, format_markdown

SPECIAL_CHARACTERS = 'a|b\n _c_ [d](e) <f> & 5% "g", \\h{i}^~$#'


def create_table(cell, score="1.0 ± 0.1"):
    return TextTable("Title", ["Path", "Score"], [[cell, score]])


def test_markdown_escapes_markup_and_line_breaks():
    expected = r'| a\|b\\n \_c\_ \[d\](e) \<f\> \& 5% "g", \\h{i}^\~\$# | 1.0 ± 0.1 |'
    assert format_markdown(create_table(SPECIAL_CHARACTERS)).splitlines()[-1] == expected
    assert "| work_dirs/mlt_8xb16 |" in format_markdown(create_table("work_dirs/mlt_8xb16"))


def test_markdown_aligns_columns_and_keeps_digits():
    assert format_markdown(create_table("007", "79.0")).splitlines() == [
        "### Title",
        "",
        "| Path   |   Score |",
        "|:-------|--------:|",
        "| 007    |    79.0 |",
    ]


def test_csv_round_trips_and_escapes_formulas():
    def read_last_row(cell):
        return list(csv.reader(format_csv(create_table(cell)).splitlines()))[-1]

    assert read_last_row(SPECIAL_CHARACTERS) == [SPECIAL_CHARACTERS.replace("\n", "\\n"), "1.0 ± 0.1"]
    assert read_last_row("=1+1")[0] == "'=1+1"


def test_latex_escapes_commands():
    expected_row = (
        r"a\textbar{}b\textbackslash{}n \_c\_ {[}d{]}(e) \textless{}f\textgreater{} \& 5\% "
        r'"g", \textbackslash{}h\{i\}\textasciicircum{}\textasciitilde{}\$\# & 1.0 $\pm$ 0.1 \\'
    )
    lines = [" ".join(line.split()) for line in format_latex(create_table(SPECIAL_CHARACTERS)).splitlines()]
    assert lines[3:] == [
        r"\begin{tabular}{lr}",
        *(r"\hline", r"Path & Score \\", r"\hline", expected_row, r"\hline"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
