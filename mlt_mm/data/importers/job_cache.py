"""A cache that lasts for one job, in which the template, the datasets and the metric read the same files."""

import gc
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ..validation.problems import collect_problems, report_problems

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_cache: ContextVar[dict[Any, tuple[bytes, list[str]]] | None] = ContextVar("job_cache", default=None)


@contextmanager
def enable_job_cache() -> Iterator[None]:
    """Cache results inside the block. Files may change between jobs, so nothing is cached outside it."""
    token = _cache.set({})
    try:
        yield
    finally:
        _cache.reset(token)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Creating a million annotations triggers collections that free nothing, and take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_in_job(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Cache `function` by the repr of its arguments. Each call gets a copy, and reports the same problems."""

    @wraps(function)
    @_pause_garbage_collection()
    def call_cached(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if (cache := _cache.get()) is None:
            return function(*args, **kwargs)
        if (key := (function, repr((args, kwargs)))) not in cache:
            problems: list[str] = []
            try:
                with collect_problems() as problems:
                    cache[key] = pickle.dumps(function(*args, **kwargs)), problems
            finally:
                report_problems(problems)
        else:
            report_problems(cache[key][1])
        return pickle.loads(cache[key][0])

    return call_cached
