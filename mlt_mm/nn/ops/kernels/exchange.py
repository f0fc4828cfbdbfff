"""IIE (Eq. 3, second line) and its LayerNorm (Eq. 4), for all levels of the pyramid in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ...pooling import PyramidBins
from .depthwise import PARAMETERS_PER_CHANNEL, load_taps, store_parameter_gradients
from .layer_norm import normalize_rows
from .reduction import allocate_partials
from .tiles import load_row
from .tuning import get_config, get_split_count, pad_width


@triton.jit
def _locate_level(level_sizes: tensor) -> tuple:
    """Return the size and the first region of this program's level. `level_sizes` has an entry per bin."""
    first_bin, first_region = 0, 0
    for _ in range(tl.program_id(1)):
        size = tl.load(level_sizes + first_bin).to(tl.int32)
        first_bin += size
        first_region += size * size
    return tl.load(level_sizes + first_bin).to(tl.int32), first_region


@triton.jit
def _load_window(
    x: tensor,
    items: tensor,
    batch_size: tensor,
    region_count: tensor,
    size: tensor,
    first_region: tensor,
    channels: tensor,
    D: tl.constexpr,
) -> tuple:
    """Return the offsets, mask and 3×3 neighbors of `items`, which index a level's regions over the batch."""
    image, cell = items[:, None] // (size * size), items[:, None] % (size * size)
    offsets = (image.to(tl.int64) * region_count + first_region + cell) * D + channels[None, :]
    mask = (image < batch_size) & (channels[None, :] < D)
    window = ()
    for tap in tl.static_range(9):
        row, column = cell // size + (tap // 3 - 1), cell % size + (tap % 3 - 1)
        is_inside = mask & (row >= 0) & (row < size) & (column >= 0) & (column < size)
        neighbor = tl.load(x + offsets + ((tap // 3 - 1) * size + (tap % 3 - 1)) * D, is_inside, 0.0)
        window += (neighbor.to(tl.float32),)
    return offsets, mask, window


@triton.jit(do_not_specialize=["batch_size", "region_count"])
def _compute_exchange_kernel(
    pooled: tensor,
    parameters: tensor,
    affine: tensor,
    output: tensor,
    saved_sums: tensor,
    eps: tensor,
    level_sizes: tensor,
    batch_size: tensor,
    region_count: tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    size, first_region = _locate_level(level_sizes)
    channels = tl.arange(0, BLOCK_D)
    taps, bias = load_taps(parameters, tl.program_id(1), channels, D)
    norm_weight, norm_bias = load_row(affine, channels, D), load_row(affine + D, channels, D)
    for start in range(tl.program_id(0) * BLOCK_M, batch_size * size * size, tl.num_programs(0) * BLOCK_M):
        items = start + tl.arange(0, BLOCK_M)
        offsets, mask, window = _load_window(
            pooled, items, batch_size, region_count, size, first_region, channels, D
        )
        total = window[4] + bias
        for tap in tl.static_range(9):
            total += window[tap] * taps[tap]
        if saved_sums is not None:
            tl.store(saved_sums + offsets, total, mask)
        standardized, _ = normalize_rows(total, channels, eps, D)
        tl.store(output + offsets, standardized * norm_weight + norm_bias, mask)


@triton.jit(do_not_specialize=["batch_size", "region_count"])
def _compute_exchange_gradient_kernel(
    grad_sums: tensor,
    pooled: tensor,
    parameters: tensor,
    grad_pooled: tensor,
    partials: tensor,
    level_sizes: tensor,
    batch_size: tensor,
    region_count: tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    size, first_region = _locate_level(level_sizes)
    channels = tl.arange(0, BLOCK_D)
    taps, _ = load_taps(parameters, tl.program_id(1), channels, D)
    grad_bias = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    grad_taps = (
        grad_bias,
        grad_bias,
        grad_bias,
        grad_bias,
        grad_bias,
        grad_bias,
        grad_bias,
        grad_bias,
        grad_bias,
    )
    for start in range(tl.program_id(0) * BLOCK_M, batch_size * size * size, tl.num_programs(0) * BLOCK_M):
        items = start + tl.arange(0, BLOCK_M)
        offsets, mask, window = _load_window(
            grad_sums, items, batch_size, region_count, size, first_region, channels, D
        )
        inputs = tl.load(pooled + offsets, mask, 0.0).to(tl.float32)
        total, new_grad_taps = window[4], ()
        for tap in tl.static_range(9):
            total += window[8 - tap] * taps[tap]
            new_grad_taps += (grad_taps[tap] + window[8 - tap] * inputs,)
        grad_taps = new_grad_taps
        grad_bias += window[4]
        tl.store(grad_pooled + offsets, total, mask)
    slot = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    store_parameter_gradients(partials, slot, channels, D, grad_taps, grad_bias)


def _get_launch_arguments(pooled: Tensor, bins: PyramidBins, min_tiles: int) -> tuple[tuple[int, int], tuple]:
    batch_size, region_count, width = pooled.shape
    min_rows = min_tiles * get_config("exchange")["BLOCK_M"]
    split_count = get_split_count("exchange", 1, batch_size * max(bins.sizes) ** 2, min_rows)
    return (split_count, len(bins.sizes)), (
        bins.level_size,
        batch_size,
        region_count,
        width,
        pad_width(width),
    )


def run_exchange_forward(
    pooled: Tensor, bins: PyramidBins, parameters: Tensor, affine: Tensor, eps: float, needs_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Return LayerNorm(pooled + depthwise(pooled)), and for the backward pass the norm's input."""
    output, sums = torch.empty_like(pooled), torch.empty_like(pooled) if needs_gradient else None
    grid, sizes = _get_launch_arguments(pooled, bins, 1)
    _compute_exchange_kernel[grid](
        pooled, parameters, affine, output, sums, eps, *sizes, **get_config("exchange")
    )
    return output, sums


def run_exchange_backward(
    grad_sums: Tensor, pooled: Tensor, bins: PyramidBins, parameters: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `pooled`, and the partial sums for `parameters`."""
    grid, sizes = _get_launch_arguments(pooled, bins, 4)
    grad_pooled = torch.empty_like(pooled)
    partials = allocate_partials(pooled, *grid, PARAMETERS_PER_CHANNEL.value * pooled.shape[2])
    _compute_exchange_gradient_kernel[grid](
        grad_sums, pooled, parameters, grad_pooled, partials, *sizes, **get_config("exchange")
    )
    return grad_pooled, partials
