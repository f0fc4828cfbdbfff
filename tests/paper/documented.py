"""Comparing printed Markdown tables with docs/reproduction.md."""

import re

from ..helpers import ROOT


def normalize_markdown(text):
    """Remove the padding and alignment of table cells, which do not change the contents."""
    return re.sub(r":?-{3,}:?", "---", re.sub(r" *\| *", "|", text))


def assert_documented(text):
    assert normalize_markdown(text) in normalize_markdown((ROOT / "docs/reproduction.md").read_text())
