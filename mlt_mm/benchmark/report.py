"""Benchmark results as text, JSON and a plot."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from mmengine.device import get_device
from tabulate import tabulate

from ..utils.output_policy import write_tracked_output
from ..version import __version__
from .backbones import measure_matmul_flop_rate
from .timing import Comparison

LEGEND = (
    "Columns: median time, half the interquartile range, time relative to the first line, and peak memory."
)


def describe_machine(precisions: Sequence[str]) -> dict[str, Any]:
    """Return the device, the versions and the measured matmul throughput in each of `precisions`."""
    cpu = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
    machine = {
        "device": torch.cuda.get_device_name() if get_device() == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "mlt-mm": __version__,
    }
    for precision in precisions:
        machine[f"matrix products in {precision}, GFLOP/s"] = round(measure_matmul_flop_rate(precision) / 1e9)
    return machine


def format_comparison(comparison: Comparison) -> str:
    notes = "".join(
        f"; {name}: {value:.3g}" if value < 100 else f"; {name}: {value:.0f}"
        for name, value in comparison.notes.items()
    )
    rows = [
        [
            name,
            f"{result.median * 1e3:.2f} ms",
            f"±{result.spread / 2:.0%}",
            f"{comparison.get_time_ratio(name):.2f}×",
            "" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:.0f} MB",
            "" if result.parameter_count is None else f"{result.parameter_count / 1e6:.1f} M parameters",
            result.variant,
        ]
        for name, result in comparison.results.items()
    ]
    table = tabulate(rows, tablefmt="plain", colalign=["left", *["right"] * 5, "left"], disable_numparse=True)
    return f"{comparison.part}: {comparison.title}{notes}\n{indent(table, '  ')}"


def write_json(path: Path, machine: dict[str, Any], comparisons: Sequence[Comparison]) -> None:
    rows = [asdict(comparison) for comparison in comparisons]
    for comparison, row in zip(comparisons, rows, strict=True):
        for name, result in comparison.results.items():
            row["results"][name].update(
                median=result.median, spread=result.spread, ratio=comparison.get_time_ratio(name)
            )
    write_tracked_output(path, json.dumps({"machine": machine, "rows": rows}, indent=1).encode() + b"\n")


def write_plot(path: Path, machine: dict[str, Any], comparisons: Sequence[Comparison]) -> None:
    figure = Figure(figsize=(10, 1.8 + 0.3 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for comparison in comparisons for name in list(comparison.results)[1:]):
        points = [
            (comparison.get_time_ratio(name), index)
            for index, comparison in enumerate(comparisons)
            if name in comparison.results
        ]
        axes.scatter(*zip(*points, strict=True), label=name)
    axes.axvline(1, color="black")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    labels = [f"{comparison.part}: {comparison.title}" for comparison in comparisons]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="Time relative to mlt-mm. Above 1×, mlt-mm is faster.", title=machine["device"])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
    _save_figure(path, figure)


def write_size_plot(path: Path, machine: dict[str, Any], comparisons: Sequence[Comparison]) -> None:
    """Plot latency against parameter count, with one panel for each of `comparisons`."""
    figure = Figure(figsize=(7, 4.5 * len(comparisons)), dpi=120, layout="constrained")
    panels = figure.subplots(len(comparisons), squeeze=False)[:, 0]
    for axes, comparison in zip(panels, comparisons, strict=True):
        points = {
            name: ((result.parameter_count or 0) / 1e6, result.median * 1e3)
            for name, result in comparison.results.items()
        }
        sizes = {name: point for name, point in points.items() if name.startswith("MLT")}
        axes.plot(*zip(*sizes.values(), strict=True), "o-", color="tab:blue")
        for name, point in points.items():
            # The labels of MLT are on the left of its line, and the baselines' are on the right.
            if name in sizes:
                style: dict[str, Any] = {"xytext": (-2, 7), "ha": "right", "color": "tab:blue"}
            else:
                style = {"xytext": (6, 4), "ha": "left", "color": "dimgray"}
                axes.plot(*point, "s", color="dimgray")
            axes.annotate(name, point, textcoords="offset points", fontsize="small", **style)
        max_x, max_y = np.max(list(points.values()), axis=0) * (1.25, 1.12)
        axes.set(xlim=(0, max_x), ylim=(0, max_y))
        axes.set(xlabel="Backbone parameters (millions)", ylabel="Latency (ms)")
        axes.set_title(f"{comparison.title.capitalize()} on {machine['device']}")
        axes.grid(alpha=0.3)
    _save_figure(path, figure)


def _save_figure(path: Path, figure: Figure) -> None:
    figure.savefig(content := BytesIO(), format="png")
    write_tracked_output(path, content.getvalue())
