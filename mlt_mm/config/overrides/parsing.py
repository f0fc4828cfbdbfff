"""Conversion of `cfg_options` dicts to a dict of dotted keys."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ...utils.choices import DOTTED_KEY_PATTERN
from ...utils.errors import UsageError

_DOTTED_KEY = re.compile(DOTTED_KEY_PATTERN)


def flatten_options(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a copy of `options` with nested dicts expanded to dotted keys, and paths converted to str.

    A nested dict is therefore merged into the config, as in mmengine's `merge_from_dict`.
    """
    flat_options: dict[str, Any] = {}
    for key, value in options.items():
        # Inside a nested dict, a dot may be part of the key, as in custom_keys={"backbone.stem": ...}.
        if not (isinstance(key, str) and _DOTTED_KEY.fullmatch(key)) or (prefix and "." in key):
            raise UsageError(
                f"cfg_options cannot set the key {key!r} in {prefix.rstrip('.') or 'the config'}. "
                "Set it in the config file, or pass a Config object."
            )
        if isinstance(value, Mapping) and value:
            flat_options |= flatten_options(value, f"{prefix}{key}.")
        else:
            flat_options[prefix + key] = _copy_value(value)
    return flat_options


def _copy_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copy_value, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
