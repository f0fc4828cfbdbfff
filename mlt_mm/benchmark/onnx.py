"""Benchmarks of MLT and Swin-T in ONNX Runtime on the CPU, with the same exporter and quantizer."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..export.graph import Run, open_session, trace
from ..export.int8 import quantize
from ..models.backbone import MLT
from ..tasks.export import DynamicAxes, get_feature_map_axes
from ..utils.choices import SWIN
from .backbones import Shape, format_shape
from .baselines import build_baseline
from .timing import Comparison, run_benchmarks

_MODELS_BY_PRECISION = {"fp32": ["MLT", SWIN], "int8": ["MLT, int8", SWIN, f"{SWIN}, int8"]}


def run_onnx_benchmarks(shapes: Sequence[Shape], rounds: int) -> Iterator[Comparison]:
    """Export MLT once with dynamic axes, and Swin-T with static axes for each of `shapes`."""
    model = MLT()
    mlt, mlt_int8 = _create_sessions(
        model, torch.randn(2, 3, 96, 160), get_feature_map_axes(len(model.out_indices))
    )
    for shape in shapes:
        images = torch.randn(shape[0], 3, *shape[1:])
        swin, swin_int8 = _create_sessions(build_baseline(SWIN, "timm", shape[1:]), images)
        sessions = {"MLT": mlt, SWIN: swin, "MLT, int8": mlt_int8, f"{SWIN}, int8": swin_int8}
        workloads = {name: partial(session, images.numpy()) for name, session in sessions.items()}
        results = run_benchmarks(workloads, rounds, measure_memory=False)
        for precision, names in _MODELS_BY_PRECISION.items():
            title = f"ONNX Runtime on the CPU, {precision}, {format_shape(shape)}"
            yield Comparison("onnx", title, {name: results[name] for name in names})


def _create_sessions(
    model: nn.Module, example: Tensor, output_axes: DynamicAxes | None = None
) -> tuple[Run, Run]:
    """Return a float32 and an int8 session of `model`."""
    graph = trace(model, example, output_axes)
    int8_graph = quantize(graph, [example.numpy()])
    return open_session(graph.SerializeToString()), open_session(int8_graph.SerializeToString())
