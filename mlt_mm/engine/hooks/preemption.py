"""Graceful shutdown on SIGTERM, which a job scheduler sends before it kills a job, and on Ctrl-C."""

import atexit
import math
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from mmengine.dist import barrier
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, distributed
from torch.utils.data import DataLoader

from ...config.shipped import TOOLS
from ...utils.dist import reduce_maximum
from ..deferred import DelayedReader
from .checkpoint import SafeCheckpointHook
from .divergence import is_between_steps

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Read at import, as the launcher may die while the datasets load.
_TORCHRUN_PID = os.getppid() if distributed.is_torchelastic_launched() else None


class PreemptionHook(Hook):
    """Finishes the step, saves a checkpoint and exits on every rank when any rank receives a signal.

    On GPUs, the ranks react one step later, as waiting for each step's collective would leave the GPUs idle.
    Validation may take longer than the grace period, so the state is saved before it and it is interrupted.
    """

    priority = "LOWEST"  # after every other hook has processed the step

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.first_sigint_time = math.inf
        self.is_saved = False
        self.checkpoint_hook: SafeCheckpointHook | None = None
        self.workers_ignore_signals = multiprocessing.RawValue("b", False)
        self._stop_requests = DelayedReader()

    @contextmanager
    def handle_signals(self, runner: Runner) -> Iterator[None]:
        """Install the signal handlers for the duration of training.

        Before the first step there is nothing to save, so a signal exits immediately. Python allows handlers
        only in the main thread, so another thread installs none.
        """
        self.checkpoint_hook = next(
            (hook for hook in runner.hooks if isinstance(hook, SafeCheckpointHook)), None
        )
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def on_signal(signal_number: int, _: Any) -> None:
            if os.getpid() != pid:  # a forked child that has not yet set its own handler
                return
            self.signal = self.signal or signal.Signals(signal_number)
            if signal_number == signal.SIGINT:
                self.first_sigint_time = min(self.first_sigint_time, time.monotonic())
                if time.monotonic() > self.first_sigint_time + 1:
                    raise KeyboardInterrupt  # a second Ctrl-C, not the first one forwarded by a launcher
            if self.is_saved:
                self._exit(runner)

        pid = os.getpid()
        self.is_saved = self.workers_ignore_signals.value = True
        # A shell starts background jobs with SIGINT ignored.
        previous = {n: signal.signal(n, on_signal) for n in _SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
        try:
            yield
        except Exception as error:
            # mmengine's bare `except:` around its config formatter turns the handler's exit into SyntaxError.
            if self.signal and isinstance(error.__context__, SystemExit):
                raise error.__context__ from None
            raise
        finally:
            for signal_number, handler in previous.items():
                signal.signal(signal_number, handler)
            self.workers_ignore_signals.value = False
            self.checkpoint_hook = None

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.is_saved = False

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not is_between_steps(runner):
            return
        self._stop_requests.submit(runner.iter, self._gather_stop_request())
        if any(is_requested for _, is_requested in self._stop_requests.read(runner.iter)):
            self._save(runner, runner.iter + 1)
            self._exit(runner)

    def before_val(self, runner: Runner) -> None:
        if self.checkpoint_hook and is_between_steps(runner):
            self._save(runner, runner.iter)
            if self._gather_stop_request():
                self._exit(runner)
            self.is_saved = True

    def after_val(self, runner: Runner) -> None:
        self.is_saved = False

    def configure_worker_signals(self, loader: DataLoader) -> None:
        """Make the workers of `loader` ignore signals during training.

        Job schedulers signal the workers too, and a terminated worker would abort the step before the save.
        """
        loader.worker_init_fn = _WorkerSignalInit(loader.worker_init_fn, self.workers_ignore_signals)
        # Workers inherit the signal mask, which protects a spawned worker until it has a handler.
        vars(loader)["_get_iterator"] = _block_signals()(loader._get_iterator)

    def _gather_stop_request(self) -> Tensor:
        # After `kill -9` of torchrun, its orphaned ranks would keep training.
        return reduce_maximum(self.signal is not None or _TORCHRUN_PID not in (None, os.getppid()))

    def _save(self, runner: Runner, iteration: int) -> None:
        if self.checkpoint_hook:
            self.checkpoint_hook.save_resume_checkpoint(runner, runner.epoch, iteration)
        barrier()  # a launcher kills all ranks as soon as one exits

    def _exit(self, runner: Runner) -> NoReturn:
        self.is_saved = False  # a second signal must not interrupt the exit
        cause, last_checkpoint = self.signal or signal.SIGTERM, runner.message_hub.get_info("last_ckpt")
        advice = f" --resume continues from {last_checkpoint}" if last_checkpoint else ""
        runner.logger.warning(f"Stopped by {cause.name}.{advice}")
        if "SLURM_JOB_ID" in os.environ:  # on every rank, as the first to exit ends the others
            subprocess.run(["bash", TOOLS / "requeue.bash"], check=False)
        raise SystemExit(128 + cause)  # nonzero, so that dependent jobs do not start


@contextmanager
def _block_signals() -> Iterator[None]:
    multiprocessing.Lock()  # under spawn, the first one starts a helper process and clears the mask
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@dataclass(frozen=True)
class _WorkerSignalInit:
    init: Callable[[int], None] | None
    ignores_signals: Any  # shared with the parent, which also ends its workers with SIGTERM

    def __call__(self, worker_id: int) -> None:
        parent_pid = os.getppid()

        def on_signal(*_: Any) -> None:
            if not self.ignores_signals.value or os.getppid() != parent_pid:
                os._exit(0)

        for signal_number in _SIGNALS:
            signal.signal(signal_number, on_signal)
            atexit.register(
                signal.signal, signal_number, signal.SIG_IGN
            )  # Python resets its handlers at exit
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        if self.init:
            self.init(worker_id)
