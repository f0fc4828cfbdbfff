"""Runs a function in each child process that starts by spawn or forkserver, before it imports a toolbox.

Needed by: every stack. A DataLoader calls `worker_init_fn` only after it has unpickled its dataset.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _CallOnUnpickle:
    callback: Callable[[], None]

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self.callback, ()


@contextmanager
def call_in_spawned_children(callback: Callable[[], None]) -> Iterator[None]:
    # A child unpickles its parent's `_config` before its arguments.
    process: Any = multiprocessing.current_process()
    process._config[__name__] = _CallOnUnpickle(callback)
    try:
        yield
    finally:
        del process._config[__name__]
