"""Isolation of the global state that an mmengine Runner changes, so that one process can run several jobs."""

import multiprocessing
import random
import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np
import torch
from mmengine.logging import MMLogger
from mmengine.utils import ManagerMixin
from torch.backends import cudnn

from ..compat.config_formatting import cache_config_formatting
from ..data.importers.job_cache import enable_job_cache
from ..engine.repeated_warnings import deduplicate_warnings


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Run a job as in a new process, and restore the caller's global state afterwards.

    A process group and the environment variables of its ranks remain, because the next job needs them.
    """
    with (
        _isolate_named_instances(),
        _isolate_random_state(),
        _restore_library_settings(),
        enable_job_cache(),
        cache_config_formatting(),
        deduplicate_warnings(),
    ):
        yield


def wait_for_unused_log_directory(work_dir: str) -> None:
    """Wait for the next second if a job that started in this one has its logs in `work_dir`.

    mmengine names the log directory by the start time, so the two jobs would share their files.
    """
    if Path(work_dir, time.strftime("%Y%m%d_%H%M%S")).exists():
        time.sleep(1.01 - time.time() % 1)


@contextmanager
def _isolate_named_instances() -> Iterator[None]:
    """mmengine reuses loggers, message hubs, visualizers and scopes by name, with their old arguments."""
    saved_instances = {manager: dict(manager._instance_dict) for manager in _list_subclasses(ManagerMixin)}
    _clear_named_instances()
    try:
        yield
    finally:
        for logger in MMLogger._instance_dict.values():
            for handler in logger.handlers:
                handler.close()
        _clear_named_instances()
        for manager, instances in saved_instances.items():
            manager._instance_dict.update(instances)


def _clear_named_instances() -> None:
    for manager in _list_subclasses(ManagerMixin):
        manager._instance_dict.clear()  # in place: a subclass may share the dict of its base class


def _list_subclasses(base: type[ManagerMixin]) -> list[type[ManagerMixin]]:
    return [found for child in base.__subclasses__() for found in (child, *_list_subclasses(child))]


@contextmanager
def _isolate_random_state() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        device_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        stack.enter_context(torch.random.fork_rng(range(device_count)))
        # mmengine draws a default seed from numpy, so the restored state would give every job the same one.
        np.random.seed()
        yield


@contextmanager
def _restore_library_settings() -> Iterator[None]:
    """Undo `Runner.setup_env` and `Runner.set_randomness`."""
    with ExitStack() as stack:
        for name in ("benchmark", "deterministic"):
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
        stack.callback(_set_deterministic_mode, *_get_deterministic_mode())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(True), force=True)
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        yield


def _get_deterministic_mode() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_deterministic_mode(is_enabled: bool, warn_only: bool) -> None:
    if _get_deterministic_mode() != (is_enabled, warn_only):  # the setter may import torch's compiler
        torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)
