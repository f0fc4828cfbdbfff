"""Loading the shipped configs as plain dicts."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

from ..compat.config_bases import skip_model_index
from ..config.loading import read_config
from ..config.shipped import config_path
from ..utils.logging import suppress_warning_logs


def load_shipped_config(name: str) -> dict[str, Any]:
    return deepcopy(_read_config_cached(name))


@cache
def _read_config_cached(name: str) -> dict[str, Any]:
    with suppress_output(), skip_model_index():
        return read_config(config_path(name))[0].to_dict()


@contextmanager
def suppress_output() -> Iterator[None]:
    """Suppress warnings and mmengine's log, which would be mixed with the tables on standard output."""
    with suppress_warning_logs(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
