"""Parsing the ids, flags and numbers of a COCO file, regardless of the JSON type that a tool wrote."""

import math
import re
from contextlib import suppress
from typing import Any

_INTEGER_TEXT = re.compile(r"\s*(-?\d{1,100})(\.0*)?\s*")
_FLAG_WORDS = {"": 0, "false": 0, "no": 0, "none": 0, "null": 0, "true": 1, "yes": 1}


def parse_id(value: Any) -> int | str:
    """Return 1 for 1, 1.0, "1", "1.0" and "001", and any other id as text."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    match = _INTEGER_TEXT.fullmatch(text := str(value))
    return int(match[1]) if match else text


def parse_flag(value: Any, key: str) -> int:
    """Return 0 or 1. `key` names the flag in the ValueError."""
    if not value:
        return 0
    if (text := str(value).strip().lower()) in _FLAG_WORDS:
        return _FLAG_WORDS[text]
    return int(parse_number(value, key) != 0)


def parse_number(value: Any, field: str) -> float:
    """Return a finite number. `field` names its location in the ValueError."""
    try:
        number = float(value) if isinstance(value, str) else value
        if math.isfinite(number):
            return number
    except (TypeError, ValueError, OverflowError):  # `suppress` would take longer than the parsing
        pass
    raise ValueError(f"has {value!r} in its {field}, where a number is expected")


def parse_numbers(values: Any, field: str) -> list[float]:
    """Parse a list, or the text of one, such as "[4, 2, 8, 8]"."""
    if isinstance(values, str):
        values = values.strip("[]() ").split(",")
    with suppress(TypeError, OverflowError):
        if all(map(math.isfinite, values)):  # no Python loop: COCO has tens of millions
            return values
    return [parse_number(value, field) for value in values]


def parse_integers(values: Any, field: str) -> list[int]:
    return list(map(int, parse_numbers(values, field)))
