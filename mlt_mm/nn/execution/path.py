"""An execution path, and running a stage on one."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from ..ops import TORCH_OPS, TorchOps
from ..ops.tiled import TiledOps
from .graph_cache import CaptureError, GraphCache
from .replay import Segment
from .structure import StageStructure


class ExecutionPath(NamedTuple):
    dtype: torch.dtype  # of the matrix multiplications
    needs_gradient: bool
    uses_triton: bool = False
    uses_graphs: bool = False


def run_eagerly(
    stage: Any, x: Tensor, scales: Tensor | None, path: ExecutionPath | None, recompute: bool = False
) -> Tensor:
    """Run `stage` without a CUDA graph. `path=None` selects the torch operators."""
    ops = _create_ops(stage, x, path)
    return stage.run_blocks(stage.embedding(x, ops), scales, ops, recompute)


def run_graphed(
    stage: Any,
    x: Tensor,
    scales: Tensor | None,
    path: ExecutionPath,
    structure: StageStructure,
    cache: GraphCache,
    on_failure: Callable[[Exception], None],
    limits_memory: bool,
) -> Tensor:
    """Replay the stage's graph, or run eagerly if `cache` has none for this input."""
    includes_embedding = structure.can_capture_embedding()

    def run_segment(x: Tensor, scales: Tensor | None = None) -> Tensor:
        if includes_embedding:
            return run_eagerly(stage, x, scales, path)
        return stage.run_blocks(x, scales, _create_ops(stage, x, path))

    if not includes_embedding:
        x = stage.embedding(x)
    first_parameter = 0 if includes_embedding else structure.embedding_parameter_count
    autocast_dtype = get_autocast_dtype(x)
    structure.record_addresses()
    requires_grad = (
        tuple(map(attrgetter("requires_grad"), structure.parameters)) if path.needs_gradient else ()
    )
    segment = Segment(run_segment, structure, requires_grad, first_parameter, autocast_dtype)
    inputs = (x,) if scales is None else (x, scales)
    needs_gradient = path.needs_gradient and (x.requires_grad or any(requires_grad[first_parameter:]))
    layout = x.shape, x.stride(), x.dtype, x.requires_grad, len(inputs)
    key = path, includes_embedding, requires_grad, autocast_dtype, layout, _get_kernel_flags()
    try:
        output = cache.replay(segment, inputs, key, needs_gradient, limits_memory)
    except CaptureError as error:
        on_failure(error)
        output = None
    return run_segment(*inputs) if output is None else output


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    is_enabled = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_enabled else None


def _create_ops(stage: Any, x: Tensor, path: ExecutionPath | None) -> TorchOps:
    if path and path.uses_triton:
        from ..ops.fused import TritonOps  # Triton is optional, and slow to import

        return TritonOps(stage, path.dtype)
    return TiledOps() if x.is_cpu else TORCH_OPS


def _get_kernel_flags() -> tuple:
    """Return the global settings by which torch chooses kernels and their precision."""
    return (
        torch.are_deterministic_algorithms_enabled(),
        *(cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision, cuda.matmul.fp32_precision),  # type: ignore[attr-defined]
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )
