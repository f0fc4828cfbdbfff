"""Traces a torch module to an ONNX graph, and runs a graph in ONNX Runtime."""

import io
import warnings
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ..predict.onnx_session import INPUT_NAME, create_session
from ..tasks.export import IMAGE_AXES, DynamicAxes
from ..tasks.exported import Run
from .modules import make_exportable

# At opset 20, ONNX Runtime runs AveragePool over 20 times slower.
_OPSET = 17


def trace(model: nn.Module, example: Tensor, output_axes: DynamicAxes | None = None) -> onnx.ModelProto:
    """Trace `model` on `example`. With `output_axes`, the batch size, height and width are dynamic."""
    buffer = io.BytesIO()
    # The tracer warns about every size that becomes a constant. Running other sizes is the reliable check.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            make_exportable(model),
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=output_axes and list(output_axes),  # type: ignore[arg-type]
            dynamic_axes=output_axes and {INPUT_NAME: IMAGE_AXES, **output_axes},
            opset_version=_OPSET,
            dynamo=False,  # several times as fast as the symbolic-shape exporter
        )
    return onnx.load_from_string(buffer.getvalue())


def replace_constants(graph: onnx.ModelProto, constants: Mapping[str, float]) -> onnx.ModelProto:
    """Return a copy of `graph` in which the initializers that `constants` names have its values."""
    graph = deepcopy(graph)
    initializers = {tensor.name: tensor for tensor in graph.graph.initializer}
    for name, value in constants.items():
        initializers[name].CopyFrom(onnx.numpy_helper.from_array(np.array(value, np.float32), name))
    return graph


def open_session(graph: Path | bytes) -> Run:
    """Return a function that runs `graph` on the CPU."""
    session = create_session(graph)
    return lambda images: session.run(None, {INPUT_NAME: images})
