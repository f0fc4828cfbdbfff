"""Conversion of parsed command-line arguments to keyword arguments of the API."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from mmengine.config import DictAction

_INNER_SPACES = re.compile(r"(?<=[^ ,(\[]) +(?=[^ ,)\]])")
_SPACE_MARKER = "\0"  # no command-line argument contains it


def convert_arguments(args: Namespace) -> dict[str, Any]:
    arguments = {**vars(args), "cfg_options": parse_overrides(args.cfg_options)}
    if "local_rank" in arguments:  # the API reads it from the environment
        os.environ.setdefault("LOCAL_RANK", str(arguments.pop("local_rank")))
    return arguments


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Parse KEY=VALUE arguments in mmengine's syntax, but preserve spaces inside a name or a path."""
    options: dict[str, Any] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        value = DictAction._parse_iterable(_INNER_SPACES.sub(lambda m: _SPACE_MARKER * len(m[0]), text))
        options.pop(key, None)  # options apply in order, and the last value of a key is used
        options[key] = _restore_spaces(value)
    return options


def _restore_spaces(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_restore_spaces, value))
    return value.replace(_SPACE_MARKER, " ") if isinstance(value, str) else value
