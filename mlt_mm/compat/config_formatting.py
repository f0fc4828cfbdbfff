"""A cache for the formatting of configs.

Needed by: mmengine 0.10 and its onedl fork, which run yapf on the whole config for the log, for each
visualizer backend and for each checkpoint.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from mmengine.config import config as config_module


def cache_config_formatting() -> AbstractContextManager[Any]:
    """Return a context in which each distinct config text is formatted once. mmengine's style is constant."""
    format_code, results = config_module.FormatCode, {}

    def format_once(text: str, **options: Any) -> Any:
        if text not in results:
            results[text] = format_code(text, **options)
        return results[text]

    return patch.object(config_module, "FormatCode", format_once)
