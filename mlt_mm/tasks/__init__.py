"""Everything that differs by task, with one subpackage for each task.

A subpackage sets `SCOPE`, the `default_scope` of its configs, in `__init__.py`, and `TASK` in `task.py`.
Every `__init__.py` is imported to find a task, so it must not import a toolbox.
"""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from .base import Task


def find_task_packages() -> dict[str, str]:
    """Return the name of each task's subpackage by its `SCOPE`."""
    names = [module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.") if module.ispkg]
    return {import_module(name).SCOPE: name for name in names}


def get_task(cfg: Mapping[str, Any]) -> Task:
    """Return the task for `cfg.default_scope` and import its toolbox. An unknown scope gets the base Task."""
    package = find_task_packages().get(cfg.get("default_scope", ""))
    return import_module(f"{package}.task").TASK if package else Task()
