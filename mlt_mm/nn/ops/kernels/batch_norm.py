"""BatchNorm with an optional ReLU, on channels-last tensors: the stem's are the largest in the network."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .reduction import allocate_partials, sum_partials
from .tiles import load_row, load_tile, store_column_sums, store_tile
from .tuning import get_config, get_split_count


@triton.jit
def _locate_channels(BLOCK_C: tl.constexpr) -> tensor:
    return tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit(do_not_specialize=["row_count"])
def _compute_batch_norm_sums_kernel(
    x: tensor,
    partials: tensor,
    row_count: tensor,
    width: tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Sum x - x[0] and its square. The shift avoids cancellation where the mean is large."""
    channels = _locate_channels(BLOCK_C)
    shift = load_row(x, channels, width)
    sums = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for start in range(tl.program_id(0) * BLOCK_M, row_count, tl.num_programs(0) * BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        values = load_tile(x, rows, row_count, width, channels, width).to(tl.float32)
        values = tl.where(rows[:, None] < row_count, values - shift, 0.0)
        sums += values
        squares += values * values
    partials += tl.program_id(0) * 2 * width
    store_column_sums(partials, channels, width, sums)
    store_column_sums(partials + width, channels, width, squares)


@triton.jit(do_not_specialize=["row_count"])
def _compute_batch_norm_kernel(
    x: tensor,
    sums: tensor,
    running_mean: tensor,
    running_var: tensor,
    weight: tensor,
    bias: tensor,
    output: tensor,
    statistics: tensor,
    momentum: tensor,
    eps: tensor,
    lower_bound: tensor,
    row_count: tensor,
    width: tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Use the running statistics if `sums` is None. Save the mean and 1 / std in `statistics`."""
    channels, rows = _locate_channels(BLOCK_C), tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = channels[None, :]
    is_writer = (columns < width) & (tl.program_id(0) == 0)
    if sums is None:
        mean, variance = load_row(running_mean, channels, width), load_row(running_var, channels, width)
    else:
        count = tl.cast(row_count, tl.float32)
        shifted_mean = load_row(sums, channels, width) / count
        variance = load_row(sums + width, channels, width) / count - shifted_mean * shifted_mean
        variance = tl.where(variance < 0, 0.0, variance)
        mean = shifted_mean + load_row(x, channels, width)
    inverse_std = tl.rsqrt(variance + eps)
    tl.store(statistics + columns, mean, is_writer)
    tl.store(statistics + width + columns, inverse_std, is_writer)
    if sums is not None:
        old_mean, old_variance = (
            tl.load(running_mean + columns, is_writer, 0.0),
            tl.load(running_var + columns, is_writer, 0.0),
        )
        tl.debug_barrier()  # several threads hold each channel, and all must read before one writes
        tl.store(running_mean + columns, old_mean + momentum * (mean - old_mean), is_writer)
        tl.store(
            running_var + columns,
            old_variance + momentum * (variance * count / (count - 1) - old_variance),
            is_writer,
        )
    standardized = (load_tile(x, rows, row_count, width, channels, width).to(tl.float32) - mean) * inverse_std
    values = standardized * load_row(weight, channels, width) + load_row(bias, channels, width)
    store_tile(
        output, rows, row_count, width, channels, width, tl.where(values < lower_bound, lower_bound, values)
    )


@triton.jit
def _load_gradient(
    inputs: tl.tuple, lower_bound: tensor, rows: tensor, row_count: tensor, channels: tensor, width: tensor
) -> tuple:
    """Return the gradient before the ReLU, the standardized input, and the norm's slope."""
    grad_output, x, statistics, weight, bias = inputs
    inverse_std, scale = load_row(statistics + width, channels, width), load_row(weight, channels, width)
    values = load_tile(x, rows, row_count, width, channels, width).to(tl.float32)
    standardized = (values - load_row(statistics, channels, width)) * inverse_std
    gradient = load_tile(grad_output, rows, row_count, width, channels, width).to(tl.float32)
    is_clipped = standardized * scale + load_row(bias, channels, width) <= lower_bound
    return tl.where(is_clipped, 0.0, gradient), standardized, scale * inverse_std


@triton.jit(do_not_specialize=["row_count"])
def _compute_batch_norm_parameter_gradient_kernel(
    inputs: tl.tuple,
    partials: tensor,
    lower_bound: tensor,
    row_count: tensor,
    width: tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    channels = _locate_channels(BLOCK_C)
    grad_weight = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    grad_bias = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for start in range(tl.program_id(0) * BLOCK_M, row_count, tl.num_programs(0) * BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        gradient, standardized, _ = _load_gradient(inputs, lower_bound, rows, row_count, channels, width)
        grad_weight += gradient * standardized
        grad_bias += gradient
    partials += tl.program_id(0) * 2 * width
    store_column_sums(partials, channels, width, grad_weight)
    store_column_sums(partials + width, channels, width, grad_bias)


@triton.jit(do_not_specialize=["row_count", "uses_batch_statistics"])
def _compute_batch_norm_input_gradient_kernel(
    inputs: tl.tuple,
    grad_affine: tensor,
    grad_x: tensor,
    uses_batch_statistics: tensor,
    lower_bound: tensor,
    row_count: tensor,
    width: tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    channels, rows = _locate_channels(BLOCK_C), tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    gradient, standardized, slope = _load_gradient(inputs, lower_bound, rows, row_count, channels, width)
    if uses_batch_statistics:
        through_statistics = standardized * load_row(grad_affine, channels, width) + load_row(
            grad_affine + width, channels, width
        )
        gradient -= through_statistics * (1.0 / tl.cast(row_count, tl.float32))
    store_tile(grad_x, rows, row_count, width, channels, width, gradient * slope)


def _get_launch_arguments(x: Tensor) -> tuple[tuple[int, int], tuple[int, int], dict[str, Any]]:
    """Return the grid with a program for each tile, the grid of a reduction, and the size arguments."""
    config, width = get_config("batch_norm"), x.shape[-1]
    row_count, tile_count = x.numel() // width, triton.cdiv(width, config["BLOCK_C"])
    split_count = get_split_count("batch_norm", tile_count, row_count, 4 * config["BLOCK_M"])
    options = {"row_count": row_count, "width": width, **config}
    return (triton.cdiv(row_count, config["BLOCK_M"]), tile_count), (split_count, tile_count), options


def run_batch_norm_forward(x: Tensor, norm: Any, lower_bound: float) -> tuple[Tensor, Tensor]:
    """Return the output and the statistics for backward. In training, update the running statistics."""
    grid, reduction_grid, options = _get_launch_arguments(x)
    sums = None
    if norm.training:
        partials = allocate_partials(x, reduction_grid[0], 2, x.shape[-1])
        _compute_batch_norm_sums_kernel[reduction_grid](x, partials, **options)
        (sums,) = sum_partials(partials)
        norm.num_batches_tracked.add_(1)
    outputs = torch.empty_like(x), x.new_empty(2, x.shape[-1], dtype=torch.float32)
    state = norm.running_mean, norm.running_var, norm.weight, norm.bias
    _compute_batch_norm_kernel[grid](
        x, sums, *state, *outputs, float(norm.momentum), norm.eps, lower_bound, **options
    )
    return outputs


def run_batch_norm_backward(
    grad_output: Tensor, saved: tuple[Tensor, ...], uses_batch_statistics: bool, lower_bound: float
) -> tuple[Tensor, ...]:
    """`saved` is (x, statistics, weight, bias). Returns the gradients of x, weight and bias."""
    inputs, grad_x = (grad_output, *saved), torch.empty_like(grad_output)
    grid, reduction_grid, options = _get_launch_arguments(grad_x)
    partials = allocate_partials(grad_x, reduction_grid[0], 2, grad_x.shape[-1])
    _compute_batch_norm_parameter_gradient_kernel[reduction_grid](inputs, partials, lower_bound, **options)
    (grad_affine,) = sum_partials(partials)
    _compute_batch_norm_input_gradient_kernel[grid](
        inputs, grad_affine, grad_x, int(uses_batch_statistics), lower_bound, **options
    )
    return grad_x, *grad_affine
