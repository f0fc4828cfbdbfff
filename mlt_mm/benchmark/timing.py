"""Measuring the time and the peak memory of workloads that are compared with each other."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from mmengine.device import get_device
from torch.profiler import ProfilerActivity, profile

from ..nn.execution.capture import get_pool_bytes

Workload = Callable[[], object]


@dataclass
class Measurement:
    seconds: list[float]  # one value per round
    peak_bytes: int | None = None  # the tensors that one call allocates, plus its CUDA graph memory pools
    variant: str = ""  # whether MLT is folded, or a baseline's library and memory format
    parameter_count: int | None = None  # only in the part "sizes"

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The interquartile range divided by the median."""
        first_quartile, _, third_quartile = statistics.quantiles(self.seconds, method="inclusive")
        return (third_quartile - first_quartile) / self.median


@dataclass
class Comparison:
    """One entry of "rows" in results.json. The first item of `results` is this package's implementation."""

    part: str
    title: str
    results: dict[str, Measurement]
    notes: dict[str, float] = field(default_factory=dict)

    def get_time_ratio(self, name: str) -> float:
        """Return the median time of the result `name` divided by that of the first result."""
        return self.results[name].median / next(iter(self.results.values())).median


def run_benchmarks(
    workloads: Mapping[str, Workload], rounds: int, *, measure_memory: bool = True, warm_up: bool = True
) -> dict[str, Measurement]:
    """Time each of `workloads` once per round, so that a change in machine speed affects all of them."""
    results = {name: Measurement([]) for name in workloads}
    repeat_counts = dict.fromkeys(workloads, 1)
    graph_bytes = dict.fromkeys(workloads, 0)
    for name, workload in workloads.items() if warm_up else ():
        if get_device() == "cuda":
            bytes_before = measure_graph_bytes()
            _measure_seconds(workload, 3)  # CUDA graphs are captured after the first call
            graph_bytes[name] = measure_graph_bytes() - bytes_before
        # The first call selects kernels and compiles. A short workload is repeated to reduce timer noise.
        if _measure_seconds(workload, 1) < 0.3 or get_device() != "cpu":
            repeat_counts[name] = max(1, round(0.15 / _measure_seconds(workload, 1)))
    for workload in workloads.values() if warm_up and get_device() == "cuda" else ():
        workload()  # refills the allocator's cache, which `measure_graph_bytes` emptied
    for _ in range(rounds):
        for name, workload in workloads.items():
            results[name].seconds.append(_measure_seconds(workload, repeat_counts[name]))
    for name, workload in workloads.items() if measure_memory else ():
        results[name].peak_bytes = measure_peak_bytes(workload) + graph_bytes[name]
    return results


def measure_graph_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()  # frees the memory pools of deleted graphs
    return get_pool_bytes()


def measure_peak_bytes(workload: Workload) -> int:
    gc.collect()
    if get_device() == "cuda":
        bytes_before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        workload()
        return torch.cuda.max_memory_allocated() - bytes_before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        workload()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in events), initial=0))


def _measure_seconds(workload: Workload, repeat_count: int) -> float:
    start = read_clock()
    for _ in range(repeat_count):
        workload()
    return (read_clock() - start) / repeat_count


def read_clock() -> float:
    if get_device() == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
