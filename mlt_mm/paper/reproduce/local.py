"""Running a job on this machine."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from ...config.shipped import TOOLS
from .jobs import Job

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def build_command(job: Job) -> list[str]:
    if job.gpu_count == 1:
        return [sys.executable, str(TOOLS / "train.py"), job.cfg.filename, *job.train_arguments]
    return ["bash", str(TOOLS / "dist_train.sh"), job.cfg.filename, str(job.gpu_count), *job.train_arguments]


def run_command(command: Sequence[str]) -> tuple[int, int | None]:
    """Run `command`, forwarding stop signals to it. Return its exit code and the first signal, if any."""
    received_signals: list[int] = []
    process: subprocess.Popen | None = None

    def forward_signal(signal_number: int, _: Any) -> None:
        received_signals.append(signal_number)
        if process:  # training saves a checkpoint on SIGTERM and SIGINT, but not on SIGHUP
            process.send_signal(signal.SIGTERM if signal_number == signal.SIGHUP else signal_number)

    # Signals that are ignored, as under nohup and in a shell's background jobs, stay ignored.
    previous_handlers = {
        signal_number: signal.signal(signal_number, forward_signal)
        for signal_number in _STOP_SIGNALS
        if signal.getsignal(signal_number) != signal.SIG_IGN
    }
    try:
        # Without a new session the job would receive Ctrl-C twice, and exit without saving.
        process = subprocess.Popen(
            command, env={**os.environ, "PYTHON": sys.executable, "NNODES": "1"}, start_new_session=True
        )
        if received_signals:
            process.terminate()
        return process.wait(), next(iter(received_signals), None)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
