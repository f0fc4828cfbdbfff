"""Advisory file locks between processes.

They use `lockf`, not `flock`, whose lock the orphaned dataloader workers of a killed job would inherit.
A process loses its `lockf` lock when it closes any descriptor of the file, so only other processes
may call `find_lock_owner`.
"""

import errno
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


class LockHeldError(Exception):
    """Another process, described by `owner`, holds the lock."""

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self.owner = owner


@contextmanager
def lock_file(path: Path, *, warn_if_unsupported: bool = True) -> Iterator[None]:
    """Lock `path` without blocking, and write this process's ID and host name into it.

    Creates the file and its directory. Raises `LockHeldError` if another process holds the lock, and
    `OSError` if the file cannot be opened. Some cluster file systems have no locks: the body then runs
    unlocked.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # O_NOFOLLOW: the file is truncated, which must not reach the target of a symbolic link.
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666), "a+") as file:
        file.seek(0)  # `lockf` locks from the current offset
        try:
            _call_lockf(file, os.F_TLOCK)
        except OSError as error:
            if warn_if_unsupported:
                warnings.warn(
                    f"{path.parent} cannot be locked, so start no second job in it: {error}", stacklevel=1
                )
        file.truncate()
        print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
        yield


def find_lock_owner(path: Path) -> str | None:
    """Return a description of the process that holds the lock on `path`, or None if there is none."""
    try:
        with path.open() as file:
            _call_lockf(file, os.F_TEST)
    except LockHeldError as error:
        return error.owner
    except OSError:  # no such file, or a file system without locks
        pass
    return None


def _call_lockf(file: IO[str], command: int) -> None:
    try:
        os.lockf(file.fileno(), command, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise LockHeldError(file.read() or "just starting") from None
        raise
