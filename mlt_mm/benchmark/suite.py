"""Running the selected benchmarks and saving their results."""

import io
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..data.synthetic.datasets import FULL_SIZE_SCENES, write_datasets
from ..data.validation.paths import check_data_paths
from ..utils.output_policy import check_outputs
from .backbones import Shape, run_backbone_benchmarks, run_size_benchmarks
from .evaluation import run_evaluation_benchmarks
from .iterations import run_iteration_benchmarks
from .pipelines import run_pipeline_benchmarks
from .recipes import load_recipe
from .report import LEGEND, describe_machine, format_comparison, write_json, write_plot, write_size_plot
from .steps import run_step_benchmarks
from .timing import Comparison


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions:
    """The options of the benchmark command, whose help describes them."""

    parts: Sequence[str]
    shapes: Sequence[Shape]
    precisions: Sequence[str]
    modes: Sequence[str]
    baselines: Sequence[str]
    execution: Mapping[str, Any]  # MLT's `backend` and `cuda_graphs` arguments
    all_paths: bool
    compiled_models: Sequence[str]
    configs: Sequence[str]
    data_roots: Mapping[str, Path]  # by config; the others use synthetic data
    cfg_options: Mapping[str, Any]
    window_length: int
    coco_image_count: int
    rounds: int
    work_dir: Path
    overwrite: bool


def run_suite(options: BenchmarkOptions, report: Callable[[str], None]) -> list[Path]:
    """Run the benchmarks, pass the text of each result to `report`, and return the files that were saved.

    `report` is called while `sys.stdout` is redirected.
    """
    json_path, plot_path = options.work_dir / "results.json", options.work_dir / "results.png"
    size_plot_path = options.work_dir / "sizes.png"
    output_paths = [json_path, plot_path, *[size_plot_path] * ("sizes" in options.parts)]
    check_outputs(output_paths, [], options.overwrite)
    data_roots = {name: root for name, root in options.data_roots.items() if name in options.configs}
    for name, data_root in data_roots.items():
        check_data_paths(load_recipe(name, data_root), "train", "test")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise the profiler logs each start and stop
    warnings.simplefilter("ignore")
    torch.backends.cudnn.benchmark = True
    machine = describe_machine(options.precisions)
    report("\n".join([*(f"{name}: {value}" for name, value in machine.items()), "", LEGEND, ""]))

    comparisons: list[Comparison] = []
    # The toolboxes print while they build models and evaluate.
    with tempfile.TemporaryDirectory() as temporary_directory, redirect_stdout(io.StringIO()):
        for comparison in _run_parts(options, data_roots, Path(temporary_directory)):
            comparisons.append(comparison)
            report(format_comparison(comparison))
            write_json(json_path, machine, comparisons)  # an interrupted run keeps its results so far
    write_plot(plot_path, machine, comparisons)
    if "sizes" in options.parts:
        write_size_plot(size_plot_path, machine, [row for row in comparisons if row.part == "sizes"])
    return output_paths


def _run_parts(
    options: BenchmarkOptions, data_roots: dict[str, Path], temporary_directory: Path
) -> Iterator[Comparison]:
    parts, rounds = options.parts, options.rounds
    if "backbone" in parts:
        yield from run_backbone_benchmarks(
            options.shapes,
            options.precisions,
            options.modes,
            baselines=options.baselines,
            execution=options.execution,
            all_paths=options.all_paths,
            compiled_models=options.compiled_models,
            rounds=rounds,
        )
    if "sizes" in parts:
        yield from run_size_benchmarks(
            options.shapes,
            options.precisions,
            baselines=options.baselines,
            execution=options.execution,
            rounds=rounds,
        )
    if "onnx" in parts:
        from .onnx import run_onnx_benchmarks  # needs the optional ONNX packages

        yield from run_onnx_benchmarks(options.shapes, rounds)
    if {"steps", "iterations", "inputs"} & set(parts):
        missing_names = [name for name in options.configs if name not in data_roots]
        data_roots = data_roots | _write_synthetic_datasets(missing_names, temporary_directory)
    if "steps" in parts:
        yield from run_step_benchmarks(
            data_roots, options.precisions, options.modes, rounds, options.execution
        )
    if "iterations" in parts:
        yield from run_iteration_benchmarks(
            data_roots,
            options.precisions,
            execution=options.execution,
            cfg_options=options.cfg_options,
            rounds=rounds,
            window_length=options.window_length,
        )
    if "inputs" in parts:
        yield from run_pipeline_benchmarks(data_roots, rounds)
    if "evaluation" in parts:
        yield from run_evaluation_benchmarks(temporary_directory, options.coco_image_count, rounds)


def _write_synthetic_datasets(names: Sequence[str], directory: Path) -> dict[str, Path]:
    """Write full-size images, at least one batch for each split, and return the data roots."""
    data_roots: dict[str, Path] = {}
    for name in names:
        val_size = 64 if name == "imagenet" else 1
        data_roots |= write_datasets(
            directory, train=16, val=val_size, scene_configs={name: FULL_SIZE_SCENES[name]}
        )
    return data_roots
