"""Benchmarks of training iterations, including the data loader and the hooks, against mmengine's Runner."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.registry import DATASETS
from mmengine.runner import Runner
from torch.autograd import DeviceType
from torch.backends import cudnn
from torch.profiler import ProfilerActivity, profile

from ..apis.options import TrainOptions
from ..apis.train import build_train_config
from ..engine.runner import build_runner
from .recipes import RECIPES, load_recipe, use_stock_components
from .timing import Comparison, Measurement, read_clock


class _TimingFinished(Exception):
    """Stops training before validation or a checkpoint."""


class TimingHook(Hook):
    """Warms up for `rounds` windows of `window_length` iterations, times as many, then profiles one."""

    priority = "LOWEST"

    def __init__(self, rounds: int, window_length: int) -> None:
        self.rounds, self.window_length = rounds, window_length
        self.measurement = Measurement([])
        self.busy_seconds = 0.0  # GPU time per iteration
        self._profiler: Any = profile(activities=[ProfilerActivity.CUDA]) if get_device() == "cuda" else None
        self._window_start = 0.0

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        window_count, remainder = divmod(runner.iter + 1, self.window_length)
        if remainder:
            return
        now = read_clock()
        if self.rounds < window_count <= 2 * self.rounds:
            self.measurement.seconds.append((now - self._window_start) / self.window_length)
        self._window_start = now
        if window_count < 2 * self.rounds:
            return
        if self._profiler is None:
            raise _TimingFinished
        if window_count == 2 * self.rounds:
            self._profiler.start()
            return
        self._profiler.stop()
        events = self._profiler.profiler.kineto_results.events()
        spans = [
            (event.start_ns(), event.end_ns())
            for event in events
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
        ]
        self.busy_seconds = measure_union(spans) / 1e9 / self.window_length
        raise _TimingFinished


def measure_union(spans: Sequence[tuple[int, int]]) -> int:
    """Return the length of the union of `spans`. Kernels and copies on different streams overlap."""
    total = covered_until = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total


def run_iteration_benchmarks(
    data_roots: Mapping[str, Path],
    precisions: Sequence[str],
    *,
    execution: Mapping[str, Any],
    cfg_options: Mapping[str, Any],
    rounds: int,
    window_length: int,
) -> Iterator[Comparison]:
    """Time the config that the train command would run, for each of `data_roots` and `precisions`."""
    for name, data_root in data_roots.items():
        dataloader_cfg = load_recipe(name, data_root).train_dataloader
        sample_count = len(DATASETS.build(dataloader_cfg.dataset))
        default_options = {"train_dataloader.batch_size": dataloader_cfg.batch_size, "randomness.seed": 0}
        for precision in precisions:
            hooks = {key: TimingHook(rounds, window_length) for key in ("ours", "stock")}
            for key, hook in hooks.items():
                with tempfile.TemporaryDirectory() as work_dir:
                    options = TrainOptions(
                        config=RECIPES[name],
                        data_root=data_root,
                        work_dir=work_dir,
                        pretrained="none",
                        no_validate=True,
                        amp=precision == "bf16",
                        cfg_options={**default_options, **cfg_options},
                    )
                    cfg = build_train_config(options)
                    # The timing must end within the first epoch.
                    _repeat_dataset(cfg.train_dataloader, sample_count, 2 * (2 * rounds + 1) * window_length)
                    _run_training(cfg, hook, execution if key == "ours" else None)
            batch_size = cfg.train_dataloader.batch_size
            notes = {"images a second": batch_size / hooks["ours"].measurement.median}
            for key, hook in hooks.items():
                if hook.busy_seconds:
                    notes[f"GPU busy, {key}"] = hook.busy_seconds / hook.measurement.median
            results = {key: hook.measurement for key, hook in hooks.items()}
            yield Comparison("iterations", f"{name}, batch size {batch_size}, {precision}", results, notes)


def _repeat_dataset(loader: Any, sample_count: int, min_batch_count: int) -> None:
    repeat_count = math.ceil(min_batch_count * loader.batch_size / sample_count)
    loader.dataset = {"type": "RepeatDataset", "times": repeat_count, "dataset": loader.dataset}


def _run_training(cfg: Config, hook: TimingHook, execution: Mapping[str, Any] | None) -> None:
    """Train with `hook`. If `execution` is None, use stock components and torch's eager operators."""
    cfg.visualizer.name = cfg.experiment_name = Path(cfg.work_dir).name  # mmengine reuses instances by name
    cfg.model.backbone.update(execution or {"backend": "torch", "cuda_graphs": False})
    runner = build_runner(cfg) if execution else Runner.from_cfg(use_stock_components(cfg))
    runner.register_hook(hook)
    # Follow the config: cuDNN autotuning for each of COCO's shapes would take longer than the iteration.
    previous_benchmark, cudnn.benchmark = cudnn.benchmark, cfg.env_cfg.get("cudnn_benchmark", False)
    with suppress(_TimingFinished):
        runner.train()
    cudnn.benchmark = previous_benchmark
    runner.train_dataloader._iterator = runner.train_loop.dataloader_iterator = None  # stops the workers
