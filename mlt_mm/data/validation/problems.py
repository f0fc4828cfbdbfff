"""Reporting problems in a dataset. Training stops at the first report; tools/check_data.py collects all."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ...utils.errors import UsageError, format_count

_MAX_LISTED_PROBLEMS = 10
_collected_problems: ContextVar[list[str] | None] = ContextVar("problems", default=None)


def report_problems(problems: Sequence[str]) -> None:
    """Raise UsageError for `problems`, or record them inside `collect_problems`.

    Each problem is a message that names a file and a remedy.
    """
    if (collected := _collected_problems.get()) is not None:
        collected += problems
    elif len(problems) == 1:
        raise UsageError(problems[0])
    elif problems:
        lines = [
            f"The data has {format_count(len(problems), 'problem')} or more:",
            *problems[:_MAX_LISTED_PROBLEMS],
        ]
        raise UsageError("\n  ".join(lines) + "\ntools/check_data.py lists them all.")


@contextmanager
def collect_problems() -> Iterator[list[str]]:
    """Yield a list to which `report_problems` appends inside the block, instead of raising."""
    problems: list[str] = []
    token = _collected_problems.set(problems)
    try:
        yield problems
    finally:
        _collected_problems.reset(token)


def format_list(values: Iterable[object], max_count: int = 20) -> str:
    """Join the reprs of at most `max_count` of `values`, and state how many were omitted."""
    texts = [repr(value) for value in values]
    return (
        ", ".join(texts[:max_count])
        + (f" and {len(texts) - max_count} more" if len(texts) > max_count else "")
        or "none"
    )
