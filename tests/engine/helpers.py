"""Helpers that the engine tests share."""

import multiprocessing
import time
from contextlib import contextmanager

import pytest
import torch

requires_cpu_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs torch 2.3")


def mark_slow_after_first(cases):
    """Return `cases` for `parametrize`, with only the first one in the fast tier."""
    first, *others = cases
    arguments = [case if isinstance(case, tuple) else (case,) for case in others]
    return [first, *(pytest.param(*values, marks=pytest.mark.slow) for values in arguments)]


@contextmanager
def lock_in_child_process(lock):
    """Enter the context manager `lock` in a forked process, yield its ID, and kill it afterward."""
    context = multiprocessing.get_context("fork")
    is_locked = context.Event()

    def lock_and_sleep():
        with lock:
            is_locked.set()
            time.sleep(600)

    process = context.Process(target=lock_and_sleep, daemon=True)
    process.start()
    try:
        assert is_locked.wait(60)
        yield process.pid
    finally:
        process.kill()
        process.join()
