"""Defers torchvision's import of `torch._dynamo`, which takes over half a second, to its first use.

Needed by: the versions of torchvision, such as 0.29, whose `ops/roi_align.py` imports `is_compile_supported`.
Only that import statement is intercepted, and only while torchvision loads. `sys.modules` is not modified.
"""

import builtins
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

_MODULE_NAME = "torch._dynamo.utils"


def import_torchvision() -> None:
    original_import = builtins.__import__

    def import_lazily(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if (name, fromlist) == (_MODULE_NAME, ("is_compile_supported",)):
            return SimpleNamespace(is_compile_supported=_is_compile_supported)
        return original_import(name, globals, locals, fromlist, level)

    with patch.object(builtins, "__import__", import_lazily):
        import_module("torchvision")


def _is_compile_supported(*args: Any, **kwargs: Any) -> Any:
    return import_module(_MODULE_NAME).is_compile_supported(*args, **kwargs)
