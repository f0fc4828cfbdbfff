"""Static int8 quantization, for ONNX Runtime on a CPU."""

import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper
from onnxruntime import quantization  # type: ignore[import-untyped]
from onnxruntime.quantization.fusions import FusionGelu  # type: ignore[import-untyped]
from onnxruntime.quantization.onnx_model import ONNXModel  # type: ignore[import-untyped]

from ..predict.onnx_session import INPUT_NAME
from ..utils.logging import suppress_warning_logs


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self.feeds = ({INPUT_NAME: images} for images in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantize(
    graph: onnx.ModelProto, batches: Iterable[np.ndarray], float_weights: Collection[str] = ()
) -> onnx.ModelProto:
    """Return `graph` in int8, calibrated on `batches`, except for the layers that use `float_weights`."""
    # The quantizer logs advice for its caller on the root logger.
    with tempfile.TemporaryDirectory() as directory, suppress_warning_logs():
        input_path, folded_path, output_path = (
            Path(directory, f"{name}.onnx") for name in ("input", "folded", "output")
        )
        onnx.save(graph, input_path)
        # Only constants are quantized as weights, and some SHSA weights need constant folding first.
        quantization.quant_pre_process(input_path, folded_path, skip_symbolic_shape=True)
        graph = onnx.load(folded_path)
        nodes = [*_replace_gelus_with_sigmoids(graph), *_list_quantizable_nodes(graph)]
        nodes = [node for node in nodes if not any(name in float_weights for name in node.input)]
        quantization.quantize_static(
            graph,
            output_path,
            _CalibrationReader(batches),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would saturate.
            reduce_range=True,
        )
        return onnx.load(output_path)


def _list_quantizable_nodes(graph: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the layers with weights. Pooling, attention, normalization and residual sums stay in float."""
    matrices = {tensor.name for tensor in graph.graph.initializer if len(tensor.dims) == 2}
    return [
        node
        for node in graph.graph.node
        # Relu and Reshape only propagate tensors that are already quantized.
        if node.op_type in ("Conv", "Gemm", "Relu", "Reshape")
        or (node.op_type == "MatMul" and node.input[1] in matrices)
    ]


def _replace_gelus_with_sigmoids(graph: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Replace each GELU, which has no int8 kernel, by x·σ(1.702x) (error ≤ 0.021). Return the new nodes."""
    model = ONNXModel(graph)
    FusionGelu(model).apply()
    model.add_initializer(helper.make_tensor("gelu_slope", onnx.TensorProto.FLOAT, [], [1.702]))
    gelus, nodes = [node for node in model.nodes() if node.op_type == "Gelu"], []
    for gelu in gelus:
        x, y = gelu.input[0], gelu.output[0]
        nodes += [
            helper.make_node("Mul", [x, "gelu_slope"], [f"{y}/steeper"], f"{y}/Steepen"),
            helper.make_node("Sigmoid", [f"{y}/steeper"], [f"{y}/gate"], f"{y}/Sigmoid"),
            helper.make_node("Mul", [x, f"{y}/gate"], [y], f"{y}/Gate"),
        ]
    model.remove_nodes(gelus)
    model.add_nodes(nodes)
    model.topological_sort()
    return nodes
