"""Error handling of the commands: exit statuses, and the shutdown of distributed ranks."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from torch import distributed
from torch.distributed.elastic.multiprocessing.errors.error_handler import ErrorHandler

from ..utils.errors import UsageError


@contextmanager
def handle_errors() -> Iterator[None]:
    """Decorate a command's `main`, so that a UsageError prints its message and exits with status 1."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if distributed.is_initialized():
            _exit_failed_rank(error)
        if isinstance(error, UsageError):
            sys.exit(f"error: {_get_error_message(error)}")
        raise
    if distributed.is_initialized():
        # The Runner's reference cycles keep the process group's threads alive, and a thread that is still
        # busy when Python exits aborts the process.
        gc.collect()
        distributed.destroy_process_group()


def _get_error_message(error: BaseException) -> str:
    """Return the message without the traceback that torch prepends to an error from a DataLoader worker."""
    return str(error).rpartition(f"{UsageError.__module__}.{UsageError.__name__}: ")[2].strip()


def _exit_failed_rank(error: Exception | SystemExit) -> NoReturn:
    """Exit immediately, so that the launcher ends the job. A normal exit could block on the other ranks."""
    status = error.code if isinstance(error, SystemExit) else None
    try:
        if not isinstance(status, int):
            ErrorHandler().record_exception(error)  # torchrun prints it at the end of its output
            is_usage_error = isinstance(error, UsageError)
            report = f" {_get_error_message(error)}" if is_usage_error else f"\n{traceback.format_exc()}"
            print(
                f"error on rank {distributed.get_rank()} ({socket.gethostname()}):{report}", file=sys.stderr
            )
        # torch's SIGCHLD handler would report the killed workers as an error.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in multiprocessing.active_children():
            worker.kill()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status if isinstance(status, int) else 1)
