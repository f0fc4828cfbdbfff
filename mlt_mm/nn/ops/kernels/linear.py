"""The weight and bias gradients of linear layers that have few channels and many rows."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .reduction import allocate_partials
from .tiles import get_split_range, load_tile, store_tile
from .tuning import get_config, get_split_count


@triton.jit(do_not_specialize=["row_count"])
def _compute_weight_gradient_kernel(
    grad_output: tensor,
    x: tensor,
    partials: tensor,
    row_count: tensor,
    out_width: tensor,
    in_width: tensor,
    x_stride: tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    in_tile_count = tl.cdiv(in_width, BLOCK_IN)
    out_channels = tl.program_id(0) // in_tile_count * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    in_channels = tl.program_id(0) % in_tile_count * BLOCK_IN + tl.arange(0, BLOCK_IN)
    layer, split = tl.program_id(1), tl.program_id(2)
    grad_output += layer.to(tl.int64) * row_count * out_width
    x += layer * in_width
    # Multiplying by ones sums the rows on the tensor cores, where the tile already is.
    ones = tl.full((BLOCK_M, 16), 1.0, tl.float32).to(x.dtype.element_ty)
    grad_weight = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    grad_bias = tl.zeros((BLOCK_OUT, 16), tl.float32)
    first, end = get_split_range(split, tl.num_programs(2), row_count, BLOCK_M)
    for start in range(first, end, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        gradient = tl.trans(load_tile(grad_output, rows, row_count, out_width, out_channels, out_width))
        grad_weight = tl.dot(
            gradient, load_tile(x, rows, row_count, x_stride, in_channels, in_width), grad_weight
        )
        grad_bias = tl.dot(gradient, ones, grad_bias)
    partials += (split * tl.num_programs(1) + layer) * out_width * (in_width + 1)
    store_tile(partials, out_channels, out_width, in_width, in_channels, in_width, grad_weight)
    if tl.program_id(0) % in_tile_count == 0:
        tl.store(
            partials + out_width * in_width + out_channels,
            tl.sum(grad_bias, 1) / 16,
            out_channels < out_width,
        )


def run_weight_gradient(grad_output: Tensor, x: Tensor, layer_count: int = 1, in_width: int = 0) -> Tensor:
    """Return the partial sums (splits, layers, weight then bias), flattened in the last dimension.

    `grad_output` is (layers, ..., out_width). Layer i reads the i-th `in_width` channels of `x`.
    """
    out_width, x_stride = grad_output.shape[-1], x.shape[-1]
    row_count, in_width = x.numel() // x_stride, in_width or x_stride
    config = get_config("weight_gradient", in_width)
    tile_count = triton.cdiv(out_width, config["BLOCK_OUT"]) * triton.cdiv(in_width, config["BLOCK_IN"])
    split_count = get_split_count("weight_gradient", tile_count * layer_count, row_count, 256)
    partials = allocate_partials(x, split_count, layer_count, out_width * (in_width + 1))
    grid = tile_count, layer_count, split_count
    _compute_weight_gradient_kernel[grid](
        grad_output, x, partials, row_count, out_width, in_width, x_stride, **config
    )
    return partials
