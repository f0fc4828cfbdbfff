"""Hooks that log throughput and data loading time and that reduce logging overhead; TensorBoard setup."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import Runner

from ...utils.config_tree import as_list
from ...utils.dist import reduce_maximum
from ..deferred import DelayedReader, get_histories
from .divergence import get_optim_wrappers


class DeferredLoggingHook(Hook):
    """Copies logged tensors, including the gradient norm, to the host only when a log line is due."""

    priority = "ABOVE_NORMAL"  # before the timer, or the GPU synchronization would count as data time

    def before_train(self, runner: Runner) -> None:
        self._loggers = [hook for hook in runner.hooks if isinstance(hook, LoggerHook)]
        for wrapper in get_optim_wrappers(runner):
            if hasattr(wrapper, "clip_func"):
                wrapper.clip_func = partial(_clip_and_log_norm, wrapper, wrapper.clip_func)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if any(self.every_n_inner_iters(batch_idx, logger.interval) for logger in self._loggers):
            runner.message_hub.flush()


def _clip_and_log_norm(wrapper: Any, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Clip the gradients and log the norm. Return None, as `wrapper` would convert a norm to a float."""
    if (norm := clip(*args, **kwargs)) is not None:
        wrapper.message_hub.update_scalar(f"train/{wrapper.grad_name}", norm)


class ThroughputHook(Hook):
    """Logs the training throughput of all ranks together, in images per second."""

    priority = 55  # after the timer, and before the logger

    def __init__(self, images_per_iteration: int) -> None:
        self.images_per_iteration = images_per_iteration

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if times := get_histories(runner.message_hub).get("train/time"):
            throughput = self.images_per_iteration / times.mean(runner.log_processor.window_size)
            runner.message_hub.update_scalar("train/images_per_second", throughput)


class DataWaitHook(Hook):
    """Warns once if training spends too much time waiting for the dataloader."""

    priority = 55  # after the timer
    window_size = 100  # iterations
    max_wait_fraction = 0.1

    def __init__(self) -> None:
        self.iteration_count = 0
        self.has_warned = False
        self._wait_fractions = DelayedReader()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.iteration_count += 1
        scalars = get_histories(runner.message_hub)
        if not (self.has_warned or self.iteration_count % self.window_size) and "train/data_time" in scalars:
            data_times, times = (
                scalars[f"train/{name}"].data[0][-self.window_size :] for name in ("data_time", "time")
            )
            # Exclude the longest wait, which may be worker startup or a checkpoint save.
            rank_fraction = (data_times.sum() - data_times.max()) / (times.sum() - data_times.max())
            self._wait_fractions.submit(runner.iter, reduce_maximum(rank_fraction))
        wait_fraction = max(
            (wait_fraction for _, wait_fraction in self._wait_fractions.read(runner.iter)), default=0.0
        )
        if wait_fraction > self.max_wait_fraction:
            self.has_warned = True
            runner.logger.warning(
                f"Training waited for data for {wait_fraction:.0%} of the last {self.window_size} "
                "iterations' time. Increase train_dataloader.num_workers (now "
                f"{runner.train_dataloader.num_workers}), give the job more CPU cores, or move the data to "
                "a faster disk."
            )


class HistoryLimitHook(Hook):
    """Limits each scalar's history. mmengine copies it, with up to a million values, at every iteration."""

    max_length = 10_000

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        log_processor = runner.log_processor
        window_sizes = [
            log_processor.window_size,
            *(entry.get("window_size", "global") for entry in log_processor.custom_cfg),
        ]
        if all(isinstance(window_size, int) for window_size in window_sizes):
            for name, history in get_histories(runner.message_hub).items():
                if name.startswith("train/"):
                    history.max_length = max(self.max_length, *window_sizes)


def add_tensorboard_backend(visualizer: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the `visualizer` config with a TensorBoard backend, if TensorBoard is installed."""
    backends = as_list(visualizer.get("vis_backends")) if visualizer else [{"type": "LocalVisBackend"}]
    if find_spec("tensorboard") is None or any("Tensorboard" in str(backend["type"]) for backend in backends):
        return visualizer
    return {
        "type": "Visualizer",
        **(visualizer or {}),
        "vis_backends": [*backends, {"type": "TensorboardVisBackend"}],
    }
