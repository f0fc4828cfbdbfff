"""Shows each warning of a library once per job, although every data worker and rank repeats it."""

import fcntl
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mmengine.logging import MMLogger

from ..compat.spawn_callback import call_in_spawned_children

WARNINGS_FILENAME = "warnings.txt"
_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"


class _WarningDeduplicator:
    """Replaces `warnings.showwarning`. The processes of a job record what they have shown in one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_verbose = False
        self.show_warning = warnings.showwarning
        self.deferring_pid: int | None = None  # the process that waits for the file of all ranks
        self._deferred: list[tuple[Any, ...]] = []
        self._seen: set[str] = set()

    def __call__(
        self, message: Any, category: type[Warning], filename: str, lineno: int, *args: Any, **kwargs: Any
    ) -> None:
        if not (self.is_verbose or filename.startswith(_PACKAGE_DIRECTORY)):
            if os.getpid() == self.deferring_pid:
                self._deferred.append((message, category, filename, lineno))
                return
            if not self._record(f"{filename}:{lineno}", f"{category.__name__}: {message}"):
                return
        self.show_warning(message, category, filename, lineno, *args, **kwargs)

    def filter(self, record: logging.LogRecord) -> bool:
        """Filter a logger's warnings. mmengine drops only those that the same process repeats."""
        if record.levelno != logging.WARNING or record.pathname.startswith(_PACKAGE_DIRECTORY):
            return True
        return self.is_verbose or self._record(record.name, f"WARNING: {record.getMessage()}")

    def show_deferred(self) -> None:
        self.deferring_pid = None
        while self._deferred:
            self(*self._deferred.pop(0))

    def install_in_child(self) -> None:
        self.show_warning, warnings.showwarning = warnings.showwarning, self
        get_console_handler(MMLogger.get_current_instance()).addFilter(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,), {"is_verbose": self.is_verbose}

    def _record(self, source: str, text: str) -> bool:
        """Append `text` to the file, and return whether it is new. If the file is unusable, it is new."""
        if text in self._seen:
            return False
        self._seen.add(text)
        with suppress(OSError), self.path.open("a+", encoding="utf-8", errors="replace", newline="") as file:
            with suppress(OSError):  # without locks, only simultaneous warnings are repeated
                fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            if f": {text}\n" in file.read():
                return False
            file.write(f"{source}: {text}\n")
        return True


_active: list[_WarningDeduplicator] = []


@contextmanager
def deduplicate_warnings() -> Iterator[None]:
    """Defer the warnings of libraries until `share_warnings` or the exit, and show each only once."""
    if _active:  # a nested job continues its parent's record
        yield
        return
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        deduplicator = _WarningDeduplicator(Path(directory, WARNINGS_FILENAME))
        deduplicator.deferring_pid = os.getpid()
        stack.enter_context(call_in_spawned_children(deduplicator.install_in_child))
        stack.callback(setattr, warnings, "showwarning", warnings.showwarning)
        stack.callback(_active.clear)
        stack.callback(deduplicator.show_deferred)
        warnings.showwarning = deduplicator
        _active.append(deduplicator)
        yield


def share_warnings(logger: MMLogger, log_directory: str | None = None, *, is_verbose: bool = False) -> None:
    """Also filter the warnings of `logger`, and share the record with the ranks that see `log_directory`."""
    for deduplicator in _active:
        get_console_handler(logger).addFilter(deduplicator)
        if deduplicator.deferring_pid:
            deduplicator.is_verbose = is_verbose
            deduplicator.path = Path(log_directory or deduplicator.path.parent, WARNINGS_FILENAME)
            deduplicator.show_deferred()


def get_console_handler(logger: MMLogger) -> logging.StreamHandler:
    return logger.handlers[0]  # the file handler follows it
