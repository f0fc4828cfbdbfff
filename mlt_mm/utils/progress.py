"""The progress bar of long jobs, for a terminal."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_REFRESH_INTERVAL = 0.25  # seconds


def is_interactive_terminal() -> bool:
    # `Console` alone would also accept a redirected stream under FORCE_COLOR.
    return sys.stdout.isatty() and Console().is_interactive


class ProgressBar:
    """A bar on stdout, above which this process's other output appears until `stop`.

    It fills exactly one line, so the output of another rank starts on the next line and is never erased.
    """

    def __init__(self) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.fields[status]}", markup=False),
            # Redirected output stays literal, and the terminal wraps it so that paths can be copied.
            console=Console(file=sys.stdout, soft_wrap=True, markup=False, highlight=False, emoji=False),
            auto_refresh=False,  # a thread could hold a lock while a data worker forks
            redirect_stderr=sys.stderr.isatty(),
            expand=True,
        )
        self._task_id = self._progress.add_task("", status="")
        self._next_refresh_time = 0.0
        self._progress.start()
        self._progress.console.show_cursor()  # a killed process could not restore it

    def update(self, title: str, fraction: float, details: list[str], remaining_seconds: float) -> None:
        status = "  ".join([*details, f"eta {timedelta(seconds=int(remaining_seconds))}"])
        self._progress.update(self._task_id, description=title, completed=100 * fraction, status=status)
        if time.monotonic() >= self._next_refresh_time:
            self._next_refresh_time = time.monotonic() + _REFRESH_INTERVAL
            self._progress.refresh()

    def stop(self, *, erase: bool = False) -> None:
        self._progress.live.transient = erase
        self._progress.stop()
