"""The benchmark command and its measurements."""

import json
from functools import partial
from pathlib import Path
from statistics import median

import pytest
import torch
from PIL import Image

from mlt_mm import MLT
from mlt_mm.benchmark import backbones, evaluation, recipes, report, timing
from mlt_mm.benchmark.iterations import TimingHook, measure_union
from mlt_mm.benchmark.report import format_comparison, write_json
from mlt_mm.benchmark.timing import Comparison, Measurement, measure_peak_bytes, run_benchmarks
from mlt_mm.cli import benchmark
from mlt_mm.export import MIN_TORCH_VERSION

from ..helpers import DEMOS, SMALL, write_config

cpu_only = pytest.mark.skipif(
    torch.cuda.is_available(), reason="on a GPU, the CUDA allocator measures memory"
)


@pytest.fixture(autouse=True)
def fixed_matmul_rate(request, monkeypatch):
    """Skip the throughput measurement, which takes seconds, in all but the slow tests."""
    if not request.node.get_closest_marker("slow"):
        for module in (backbones, report):
            monkeypatch.setattr(module, "measure_matmul_flop_rate", lambda precision: 1e9)


def run_benchmark_command(*args):
    benchmark.main([*map(str, args), "--rounds", "2", "--precisions", "fp32", "--work-dir", "out"])
    return json.loads(Path("out/results.json").read_text())["rows"]


def test_run_benchmarks_interleaves_workloads(monkeypatch):
    now, call_order = [0.0], []
    monkeypatch.setattr(timing, "read_clock", lambda: now[0])

    def run_workload(name, seconds):
        call_order.append(name)
        now[0] += seconds

    results = run_benchmarks(
        {"a": lambda: run_workload("a", 1), "b": lambda: run_workload("b", 3)},
        3,
        measure_memory=False,
        warm_up=False,
    )
    assert (call_order, results["a"].seconds, results["b"].median) == (["a", "b"] * 3, [1, 1, 1], 3)
    assert Measurement([1, 2, 4, 5, 100]).spread == 0.75


@cpu_only
def test_peak_memory_excludes_freed_tensors():
    def run_workload():
        persistent = torch.empty(1000, dtype=torch.uint8)
        return [len(torch.empty(size, dtype=torch.uint8)) + len(persistent) for size in (5000, 3000)]

    assert measure_peak_bytes(run_workload) == 6000


def test_report_gives_times_relative_to_first_result():
    results = {
        "MLT": Measurement([0.002] * 2, 5_000_000),
        "Swin-T": Measurement([0.004, 0.008], None, "timm"),
    }
    comparison = Comparison("backbone", "title", results, {"note": 0.25})
    assert format_comparison(comparison).splitlines() == [
        "backbone: title; note: 0.25",
        "  MLT     2.00 ms   ±0%  1.00×  5 MB",
        "  Swin-T  6.00 ms  ±17%  3.00×          timm",
    ]
    write_json(Path("results.json"), {}, [comparison])
    (row,) = json.loads(Path("results.json").read_text())["rows"]
    assert row["results"]["Swin-T"] == dict(
        seconds=[0.004, 0.008],
        peak_bytes=None,
        variant="timm",
        parameter_count=None,
        median=pytest.approx(0.006),
        spread=pytest.approx(1 / 3),
        ratio=pytest.approx(3),
    )


@pytest.mark.slow
def test_backbone_benchmark_compares_mlt_with_baselines(capsys):
    pytest.importorskip("timm")
    (row,) = run_benchmark_command(
        "--parts", "backbone", "--shapes", "1x36x68", "--modes", "training", "--peers", "Swin-T"
    )
    results = row["results"]
    assert (row["title"], list(results)) == ("training, fp32, 1×36×68", ["MLT", "literal", "Swin-T"])
    for name in ("literal", "Swin-T"):
        assert results[name]["ratio"] == median(results[name]["seconds"]) / median(results["MLT"]["seconds"])
    # The peak memory includes a float32 gradient for each parameter.
    assert results["Swin-T"]["peak_bytes"] > 4 * 27e6 > results["MLT"]["peak_bytes"] > 4 * 12e6
    assert f"{results['Swin-T']['ratio']:.2f}×" in capsys.readouterr().out
    assert Image.open("out/results.png").width == 1000


@pytest.fixture
def timed_models(monkeypatch):
    """Replace each model by one that advances the clock. Folding halves the time of MLT."""
    clock = [0.0]

    class TimedModel(torch.nn.Module):
        def __init__(self, seconds, **_):
            super().__init__()
            self.seconds, self.weight = seconds, torch.nn.Parameter(torch.zeros(1000 * seconds))

        def forward(self, images):
            clock[0] += self.seconds

    def fold_model(model):
        model.seconds /= 2
        return model

    seconds_by_arch = dict(tiny=1, small=2, base=4, large=10)
    monkeypatch.setattr(backbones, "fold_for_inference", fold_model)
    monkeypatch.setattr(backbones, "SUPPORTS_FOLDING", True)
    monkeypatch.setattr(backbones, "get_device", lambda: "cpu")
    monkeypatch.setattr(timing, "read_clock", lambda: clock[0])
    monkeypatch.setattr(timing, "measure_peak_bytes", lambda workload: 0)
    monkeypatch.setattr(backbones, "MLT", lambda arch="base", **_: TimedModel(seconds_by_arch[arch]))
    monkeypatch.setattr(backbones, "LiteralMLT", partial(TimedModel, 6))
    monkeypatch.setattr(
        backbones, "build_baseline", lambda name, library, _: TimedModel(8 + (library == "mm"))
    )
    monkeypatch.setattr(backbones, "_find_fastest_variant", backbones._find_fastest_variant.__wrapped__)
    monkeypatch.setattr(backbones, "count_flops", lambda case: 1e9)


def test_size_benchmark_plots_latency_against_parameters(timed_models, monkeypatch):
    figures, save_figure = {}, report._save_figure
    monkeypatch.setattr(
        report, "_save_figure", lambda path, figure: save_figure(path, figures.setdefault(path.name, figure))
    )
    (row,) = run_benchmark_command("--parts", "sizes", "--shapes", "1x8x8", "--peers", "Swin-T")
    assert row["results"]["Swin-T"]["ratio"] == 16
    assert {label.get_text(): label.xy for label in figures["sizes.png"].axes[0].texts} == {
        "MLT tiny": (0.001, 500),
        "MLT small": (0.002, 1000),
        "MLT base": (0.004, 2000),
        "MLT large": (0.01, 5000),
        "Swin-T": (0.008, 8000),
    }
    assert Image.open("out/sizes.png").width == 840


def test_backbone_benchmark_attributes_times_to_models(timed_models):
    (row,) = run_benchmark_command(
        "--parts", "backbone", "--shapes", "1x8x8", "--modes", "inference", "--peers", "Swin-T"
    )
    ratios = {name: result["ratio"] for name, result in row["results"].items()}
    assert ratios == {"MLT": 1, "MLT, unfolded": 2, "literal": 3, "Swin-T": 4}
    assert row["results"]["MLT"]["variant"] == "folded"
    assert row["results"]["Swin-T"]["variant"] == "timm, NCHW"
    assert row["notes"] == {"share of the matrix rate": 0.5}


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < MIN_TORCH_VERSION, reason="this torch version cannot export")
def test_onnx_benchmark_in_fp32_and_int8(monkeypatch):
    timm = pytest.importorskip("timm")
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    create_small_model = partial(timm.create_model, embed_dim=8, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1))
    monkeypatch.setattr(timm, "create_model", create_small_model)
    monkeypatch.setattr("mlt_mm.benchmark.onnx.MLT", partial(MLT, **SMALL, out_indices=(0,)))
    fp32_results, int8_results = (
        row["results"] for row in run_benchmark_command("--parts", "onnx", "--shapes", "1x64x96")
    )
    assert (list(fp32_results), list(int8_results)) == (
        ["MLT", "Swin-T"],
        ["MLT, int8", "Swin-T", "Swin-T, int8"],
    )
    assert (
        int8_results["Swin-T"]["ratio"]
        == fp32_results["Swin-T"]["median"] / int8_results["MLT, int8"]["median"]
    )


@pytest.mark.slow
def test_step_pipeline_and_evaluation_benchmarks(data, monkeypatch):
    model = dict(backbone=dict(_delete_=True, type="MLT"), neck=dict(in_channels=[128, 256, 512, 1024]))
    config = write_config(DEMOS["coco"], model=model, train_dataloader=dict(batch_size=1))
    monkeypatch.setitem(recipes.RECIPES, "coco", config)
    monkeypatch.setattr(evaluation, "_SEGMENTATION_CASES", [(19, (128, 170), (150, 200), {})])
    parts = ["--parts", "steps", "inputs", "evaluation", "--coco-images", 3]
    rows = run_benchmark_command(*parts, "--configs", "coco", "--data-roots", f"coco={data['coco']}")
    assert [list(row["results"]) for row in rows] == [["MLT", "literal", "Swin-T"]] * 2 + [
        ["ours", "stock"]
    ] * 6


def test_pipeline_benchmark_reports_throughput(data, monkeypatch):
    monkeypatch.setitem(recipes.RECIPES, "ade20k", DEMOS["ade20k"])
    (row,) = run_benchmark_command(
        "--parts", "inputs", "--configs", "ade20k", "--data-roots", f"ade20k={data['ade20k']}"
    )
    assert (row["title"], list(row["results"])) == ("ade20k, 32 images", ["ours", "stock"])
    assert row["notes"] == {"images a second": 32 / row["results"]["ours"]["median"]}


def test_measure_union_counts_overlaps_once():
    assert measure_union([(20, 25), (0, 10), (2, 4), (8, 12)]) == 17


@pytest.mark.parametrize("name", ["imagenet", pytest.param("ade20k", marks=pytest.mark.slow)])
def test_iteration_benchmark_uses_both_runners(name, data, monkeypatch):
    monkeypatch.setitem(recipes.RECIPES, name, DEMOS[name])
    steps, after_train_iter = [], TimingHook.after_train_iter

    def record_step(hook, runner, batch_idx, **kwargs):
        steps.append((type(runner).__name__, len(kwargs["data_batch"]["inputs"])))
        after_train_iter(hook, runner, batch_idx)

    monkeypatch.setattr(TimingHook, "after_train_iter", record_step)
    options = ["--window", 3, "--cfg-options", "train_dataloader.batch_size=4"]
    (row,) = run_benchmark_command(
        "--parts", "iterations", "--configs", name, "--data-roots", f"{name}={data[name]}", *options
    )
    assert steps == [("MLTRunner", 4)] * 12 + [("Runner", 4)] * 12
    assert [len(result["seconds"]) for result in row["results"].values()] == [2, 2]
    assert row["notes"] == {"images a second": 4 / row["results"]["ours"]["median"]}


def test_missing_data_root_fails_before_benchmarks():
    with pytest.raises(SystemExit, match="nowhere"):
        run_benchmark_command("--data-roots", "coco=nowhere")
