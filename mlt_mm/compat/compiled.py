"""Detects whether mmcv's compiled extension is installed.

Needed by: the onedl fork, whose `mmcv_full_available()` mistakes `FallbackExtension` for the compiled one.
"""

from importlib.util import find_spec


def has_compiled_ops() -> bool:
    spec = find_spec("mmcv._ext")
    return bool(spec and spec.loader)
