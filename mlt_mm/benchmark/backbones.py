"""Benchmarks of the backbone alone, against the literal reference and the baseline backbones."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmcv.cnn import fuse_conv_bn
from mmengine.device import get_device
from torch import Tensor, nn

from ..models.backbone import MLT
from ..nn.folding import SUPPORTS_FOLDING, fold_for_inference
from ..nn.spec import ARCHS
from .baselines import BASELINES, build_baseline
from .flops import count_multiply_adds, count_parameters
from .literal import LiteralMLT
from .timing import Comparison, Workload, run_benchmarks

Shape = tuple[int, int, int]  # batch size, height, width

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
EXECUTION_PATHS: dict[str, dict[str, Any]] = {
    f"MLT, {backend}{', graphs' * cuda_graphs}": {"backend": backend, "cuda_graphs": cuda_graphs}
    for backend, cuda_graphs in product(("triton", "torch"), (True, False))
}
_MEMORY_FORMATS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


class BaselineVariant(NamedTuple):
    library: str  # "timm" or "mm"
    memory_format: str  # a key of `_MEMORY_FORMATS`


@dataclass(frozen=True)
class BenchmarkCase:
    shape: Shape
    precision: str
    mode: str

    @property
    def is_folded(self) -> bool:
        """Whether MLT runs with folded weights, as in predict. The baselines then fold their BatchNorm."""
        return SUPPORTS_FOLDING and (get_device(), self.precision, self.mode) == ("cpu", "fp32", "inference")

    def create_workload(
        self, model: nn.Module, memory_format: torch.memory_format = torch.contiguous_format
    ) -> Workload:
        """Return a forward pass of `model` and, in training mode, a backward pass from all feature maps."""
        device, is_training = get_device(), self.mode == "training"
        model.to(device).train(is_training)
        images = torch.randn(self.shape[0], 3, *self.shape[1:], device=device).to(memory_format=memory_format)
        gradients: list[Tensor] = []
        parameters = list(model.parameters())

        def run_step() -> None:
            autocast = torch.autocast(device, torch.bfloat16, enabled=self.precision == "bf16")
            # A folded MLT skips autograd's tracking of views, so the other models do too.
            with torch.inference_mode(self.is_folded), torch.set_grad_enabled(is_training), autocast:
                feature_maps = model(images)
            if is_training:
                gradients[:] = gradients or [torch.randn_like(feature_map) for feature_map in feature_maps]
                torch.autograd.backward(feature_maps, gradients)
                for parameter in parameters:  # like an optimizer, which does not traverse the modules
                    parameter.grad = None

        return run_step


def run_backbone_benchmarks(
    shapes: Sequence[Shape],
    precisions: Sequence[str],
    modes: Sequence[str],
    *,
    baselines: Collection[str] = BASELINES,
    execution: Mapping[str, Any],
    all_paths: bool = False,
    compiled_models: Collection[str] = (),
    rounds: int,
) -> Iterator[Comparison]:
    for precision, mode, shape in product(precisions, modes, shapes):
        case = BenchmarkCase(shape, precision, mode)
        workloads = {"MLT": case.create_workload(fold_for_inference(MLT(**execution)))}
        if case.is_folded:
            workloads["MLT, unfolded"] = case.create_workload(MLT(**execution))
        workloads["literal"] = case.create_workload(LiteralMLT())
        if all_paths:
            workloads |= {name: case.create_workload(MLT(**path)) for name, path in EXECUTION_PATHS.items()}
        variants = {name: _find_fastest_variant(name, _limit_shape_on_cpu(case)) for name in baselines}
        for name, variant in variants.items():
            workloads[name] = _create_baseline_workload(name, variant, case)
        if compiled_models:
            torch.compiler.reset()  # otherwise the earlier cases count toward torch's recompile limit
        for name in compiled_models:
            workloads[f"{name}, compiled"] = _create_compiled_workload(name, case)
        results = run_benchmarks(workloads, rounds)
        results["MLT"].variant = "folded" * case.is_folded
        for name, variant in variants.items():
            results[name].variant = ", ".join(variant)
        utilization = count_flops(case) / results["MLT"].median / measure_matmul_flop_rate(precision)
        title = f"{mode}, {precision}, {format_shape(shape)}"
        yield Comparison("backbone", title, results, {"share of the matrix rate": utilization})


def run_size_benchmarks(
    shapes: Sequence[Shape],
    precisions: Sequence[str],
    *,
    baselines: Collection[str],
    execution: Mapping[str, Any],
    rounds: int,
) -> Iterator[Comparison]:
    """Time inference with each size of MLT and with the baselines."""
    for precision, shape in product(precisions, shapes):
        case = BenchmarkCase(shape, precision, "inference")
        variants = {name: _find_fastest_variant(name, _limit_shape_on_cpu(case)) for name in baselines}
        workloads, parameter_counts = {}, {}
        for arch in ARCHS:
            model = fold_for_inference(MLT(arch, **execution))
            workloads[f"MLT {arch}"] = case.create_workload(model)
            parameter_counts[f"MLT {arch}"] = count_parameters(model)
        for name, variant in variants.items():
            workloads[name] = _create_baseline_workload(name, variant, case)
            # Counted before folding, which removes parameters.
            parameter_counts[name] = count_parameters(build_baseline(name, variant.library, shape[1:]))
        results = run_benchmarks(workloads, rounds)
        for name, result in results.items():
            result.variant = ", ".join(variants[name]) if name in variants else "folded" * case.is_folded
            result.parameter_count = parameter_counts[name]
        yield Comparison("sizes", f"inference, {precision}, {format_shape(shape)}", results)


def format_shape(shape: Shape) -> str:
    return "×".join(map(str, shape))


def count_flops(case: BenchmarkCase) -> int:
    """Return MLT's FLOPs for `case`. A backward pass counts as two forward passes."""
    batch_size, height, width = case.shape
    forward_flops = 2 * count_multiply_adds(MLT(), (batch_size, 3, height, width)).total
    return forward_flops * (3 if case.mode == "training" else 1)


@cache
def measure_matmul_flop_rate(precision: str) -> float:
    """Return the FLOP/s of one large matrix multiplication, with the faster of BLAS and a 1×1 convolution."""
    size = 2048 if get_device() == "cpu" else 8192
    inputs, weight = torch.randn(2, size, size, device=get_device()).to(DTYPES[precision])
    feature_map = inputs.view(1, 32, -1, size).permute(0, 3, 1, 2)
    workloads = {
        "BLAS": lambda: F.linear(inputs, weight),
        "convolution": lambda: F.conv2d(feature_map, weight[..., None, None]),
    }
    results = run_benchmarks(workloads, 5, measure_memory=False)
    return 2 * size**3 / min(result.median for result in results.values())


def _create_compiled_workload(name: str, case: BenchmarkCase) -> Workload:
    """Use timm's Swin-T, which compiles to a single graph."""
    variant = BaselineVariant("timm", "channels-last")
    model = MLT() if name == "MLT" else _build_baseline_variant(name, variant, case)
    model.compile(mode="reduce-overhead" if get_device() == "cuda" else None)
    return case.create_workload(model, torch.channels_last)


def _build_baseline_variant(name: str, variant: BaselineVariant, case: BenchmarkCase) -> nn.Module:
    model = build_baseline(name, variant.library, case.shape[1:])
    if case.is_folded:
        fuse_conv_bn(model)
    return model.to(memory_format=_MEMORY_FORMATS[variant.memory_format])  # type: ignore[call-overload]


def _create_baseline_workload(name: str, variant: BaselineVariant, case: BenchmarkCase) -> Workload:
    model = _build_baseline_variant(name, variant, case)
    return case.create_workload(model, _MEMORY_FORMATS[variant.memory_format])


def _limit_shape_on_cpu(case: BenchmarkCase) -> BenchmarkCase:
    """Shrink `case` on a CPU, where timing every variant at full size would outlast the benchmark."""
    if get_device() != "cpu":
        return case
    batch_size, height, width = case.shape
    return replace(case, shape=(min(batch_size, 2), min(height, 224), min(width, 224)))


@cache
def _find_fastest_variant(name: str, case: BenchmarkCase) -> BaselineVariant:
    variants = {str(pair): BaselineVariant(*pair) for pair in product(("timm", "mm"), _MEMORY_FORMATS)}
    workloads = {key: _create_baseline_workload(name, variant, case) for key, variant in variants.items()}
    results = run_benchmarks(workloads, 2, measure_memory=False)
    return variants[min(results, key=lambda key: min(results[key].seconds))]
