"""A hook that replaces the per-iteration log lines on a terminal with a progress bar."""

import logging
import sys
from contextlib import suppress
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...utils.progress import ProgressBar
from ..deferred import get_histories
from ..repeated_warnings import get_console_handler


class ProgressBarHook(Hook):
    """Shows one bar at a time. It uses only values that are already on the host, so it never synchronizes."""

    priority = "LOW"  # after the timer and the logger

    def __init__(self, logger: Any) -> None:
        self._handler = get_console_handler(logger)
        self._stream = self._handler.stream
        self._bar: ProgressBar | None = None
        self._handler.addFilter(_is_not_iteration_line)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        histories, details = get_histories(runner.message_hub), []
        if losses := histories.get("train/loss"):  # as of the last log line
            details.append(f"loss {losses.mean(runner.log_processor.window_size):.4f}")
        if throughputs := histories.get("train/images_per_second"):
            details.append(f"{throughputs.current():.1f} images/s")
        is_by_epoch = "max_iters" not in runner.cfg.train_cfg
        title = f"Epoch {runner.epoch + 1}/{runner.max_epochs}" if is_by_epoch else "Training"
        self._update(runner, title, runner.iter + 1, runner.max_iters, details)

    def before_val(self, runner: Runner) -> None:
        self.stop()

    def after_train(self, runner: Runner) -> None:
        self.stop()

    def after_val_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        self._update_evaluation(runner, "Validation", batch_idx + 1, len(runner.val_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        self._update_evaluation(runner, "Test", batch_idx + 1, len(runner.test_dataloader))

    def stop(self, *, erase: bool = False) -> None:
        bar, self._bar = self._bar, None
        if bar:
            self._handler.stream = self._stream
            with suppress(OSError):
                bar.stop(erase=erase)

    def _update_evaluation(self, runner: Runner, title: str, completed: int, total: int) -> None:
        self._update(runner, title, completed, total, [])
        if completed == total:  # the metrics follow
            self.stop(erase=True)

    def _update(self, runner: Runner, title: str, completed: int, total: int, details: list[str]) -> None:
        with suppress(OSError):  # as with logging, a closed terminal must not end the job
            if not self._bar:
                self._bar = ProgressBar()
                self._handler.stream = sys.stdout  # which now prints above the bar
            remaining_seconds = runner.message_hub.get_info("eta", 0)
            self._bar.update(title, completed / total, [f"{completed}/{total}", *details], remaining_seconds)


def _is_not_iteration_line(record: logging.LogRecord) -> bool:
    return not (record.module == "logger_hook" and record.funcName.endswith("_iter"))
