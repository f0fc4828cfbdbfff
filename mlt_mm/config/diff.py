"""Comparison of two configs, entry by entry."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Difference(NamedTuple):
    key: str  # dotted, as for --cfg-options
    first: Any  # None if absent
    second: Any


def find_differences(first: Any, second: Any, key: str = "") -> Iterator[Difference]:
    """Yield the entries that differ. Lists of dicts are compared by index if their lengths are equal."""
    if is_list_of_dicts(first) and is_list_of_dicts(second) and len(first) == len(second):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict):
        for name in {**second, **first}:
            yield from find_differences(first.get(name), second.get(name), f"{key}.{name}".lstrip("."))
    elif first != second:
        yield Difference(key, first, second)


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
