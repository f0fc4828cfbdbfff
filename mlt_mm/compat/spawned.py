"""Applies this package's patches in data workers that start by spawn or forkserver, under any train.py.

Needed by: every stack whose workers do not fork, which is the default on macOS and from Python 3.14. Such a
worker inherits no modules, and imports a toolbox to unpickle its dataset.
"""

import multiprocessing
from contextlib import AbstractContextManager
from multiprocessing import spawn
from typing import Any
from unittest.mock import patch


def install() -> None:
    # A child unpickles its parent's `_config` before its arguments, and so imports this package.
    process: Any = multiprocessing.current_process()
    process._config["mlt_mm"] = install


def import_before_main_module() -> AbstractContextManager[Any]:
    """Return a context in which a child imports this package even before it imports the parent's script."""
    multiprocessing.set_forkserver_preload(["mlt_mm"])  # instead of the script
    get_preparation_data = spawn.get_preparation_data
    return patch.object(
        spawn, "get_preparation_data", lambda name: {**get_preparation_data(name), "mlt_mm": install}
    )
