"""Selecting rows of the paper's tables for --rows."""

import re
from collections.abc import Sequence

from ...utils.errors import UsageError
from .. import Row, Table

MLT_SELECTOR, ALL_SELECTOR = "mlt", "all"


def select_rows(tables: Sequence[Table], selectors: Sequence[str]) -> list[tuple[Table, Row]]:
    """Return the rows that `selectors` match: "mlt" (with its ablations), "all", labels or config names."""
    rows = [(table, row) for table in tables for row in table.rows]
    for selector in selectors:
        matches = [row for _, row in rows if _is_match(row, selector)]
        if not matches:
            labels = "; ".join(dict.fromkeys(row.label for _, row in rows if row.config))
            raise UsageError(
                f"The selected tables have no row {selector!r}. Choose from: {ALL_SELECTOR}; {labels}."
            )
        if not any(row.config for row in matches):
            raise UsageError(
                f"{matches[0].label} has no config, because {matches[0].reason}. Remove it from --rows."
            )
    return [
        (table, row)
        for table, row in rows
        if row.config and any(_is_match(row, selector) for selector in selectors)
    ]


def _is_match(row: Row, selector: str) -> bool:
    if selector.lower() == MLT_SELECTOR:
        return MLT_SELECTOR in re.split("[-_]", row.config or "")
    return selector.lower() in (ALL_SELECTOR, row.label.lower(), row.config)
