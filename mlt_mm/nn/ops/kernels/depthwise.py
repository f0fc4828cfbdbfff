"""3×3 depthwise convolutions of (layers, B, H, W, C) tensors.

A warp takes one strip of an image, `COLUMNS` wide, and slides a window of three rows down it in registers.
Its threads hold different channels, so every load is coalesced and a value is loaded about once.
A layer's parameters are its flattened weight, then its bias.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .reduction import allocate_partials
from .tiles import load_row, store_column_sums
from .tuning import get_config, get_split_count

PARAMETERS_PER_CHANNEL = tl.constexpr(10)
_RUN_TIME_SIZES = ["batch_size", "height", "width", "strip_height"]


@triton.jit
def load_taps(parameters: tensor, layer: tensor, channels: tensor, channel_count: tensor) -> tuple:
    """Load the nine taps and the bias, each a (1, channels) tile."""
    parameters += layer * PARAMETERS_PER_CHANNEL * channel_count
    taps = ()
    for tap in tl.static_range(9):
        taps += (tl.load(parameters + channels[None, :] * 9 + tap, channels[None, :] < channel_count, 0.0),)
    return taps, load_row(parameters + 9 * channel_count, channels, channel_count)


@triton.jit
def store_parameter_gradients(
    partials: tensor,
    slot: tensor,
    channels: tensor,
    channel_count: tensor,
    grad_taps: tl.tuple,
    grad_bias: tensor,
) -> None:
    partials += slot * PARAMETERS_PER_CHANNEL * channel_count
    for tap in tl.static_range(9):
        tl.store(partials + channels * 9 + tap, tl.sum(grad_taps[tap], 0), channels < channel_count)
    store_column_sums(partials + 9 * channel_count, channels, channel_count, grad_bias)


@triton.jit
def _locate_strips(
    batch_size: tensor,
    height: tensor,
    width: tensor,
    strip_height: tensor,
    C: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    """Return the channels, and for each strip its first row and column, that pixel's offsets and its mask."""
    channel_tile_count = (C + BLOCK_C - 1) // BLOCK_C
    channels = tl.program_id(0) % channel_tile_count * BLOCK_C + tl.arange(0, BLOCK_C)
    strips = (tl.program_id(0) // channel_tile_count * BLOCK_S + tl.arange(0, BLOCK_S))[:, None]
    strips_across, strips_down = tl.cdiv(width, COLUMNS), tl.cdiv(height, strip_height)
    left = strips % strips_across * COLUMNS
    top = strips // strips_across % strips_down * strip_height
    image = strips // (strips_across * strips_down)
    pixel = ((tl.program_id(1) * batch_size + image).to(tl.int64) * height + top) * width + left
    return channels, top, left, pixel * C + channels[None, :], (image < batch_size) & (channels[None, :] < C)


@triton.jit
def _load_pixels(
    pointers: tensor,
    mask: tensor,
    left: tensor,
    width: tensor,
    C: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
) -> tuple:
    """Load one row's pixels, from `FIRST` to `END` columns right of `left`, with zeros outside the image."""
    pixels = ()
    for column in tl.static_range(FIRST, END):
        is_inside = left > 0 if column < 0 else left + column < width
        pixels += (tl.load(pointers + column * C, mask & is_inside, 0.0).to(tl.float32),)
    return pixels


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def _compute_depthwise_kernel(
    x: tensor,
    parameters: tensor,
    output: tensor,
    batch_size: tensor,
    height: tensor,
    width: tensor,
    strip_height: tensor,
    C: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    channels, row, left, offsets, mask = _locate_strips(
        batch_size, height, width, strip_height, C, BLOCK_S, BLOCK_C, COLUMNS
    )
    taps, bias = load_taps(parameters, tl.program_id(1), channels, C)
    above = _load_pixels(x + offsets - width * C, mask & (row > 0), left, width, C, -1, COLUMNS + 1)
    center = _load_pixels(x + offsets, mask, left, width, C, -1, COLUMNS + 1)
    for _ in range(strip_height):
        below = _load_pixels(
            x + offsets + width * C, mask & (row + 1 < height), left, width, C, -1, COLUMNS + 1
        )
        window = (above, center, below)
        for column in tl.static_range(COLUMNS):
            total = bias
            for tap in tl.static_range(9):
                total = total + taps[tap] * window[tap // 3][column + tap % 3]
            tl.store(output + offsets + column * C, total, mask & (row < height) & (left + column < width))
        above, center = center, below
        offsets += width * C
        row += 1


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def _compute_depthwise_gradient_kernel(
    grad_output: tensor,
    x: tensor,
    parameters: tensor,
    grad_x: tensor,
    partials: tensor,
    batch_size: tensor,
    height: tensor,
    width: tensor,
    strip_height: tensor,
    C: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One window of `grad_output` gives the gradients of the pixel at its center and of the taps."""
    channels, row, left, offsets, mask = _locate_strips(
        batch_size, height, width, strip_height, C, BLOCK_S, BLOCK_C, COLUMNS
    )
    taps, _bias = load_taps(parameters, tl.program_id(1), channels, C)
    zeros = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    grad_taps, grad_bias = (zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros), zeros
    above = _load_pixels(grad_output + offsets - width * C, mask & (row > 0), left, width, C, -1, COLUMNS + 1)
    center = _load_pixels(grad_output + offsets, mask, left, width, C, -1, COLUMNS + 1)
    for _ in range(strip_height):
        below = _load_pixels(
            grad_output + offsets + width * C, mask & (row + 1 < height), left, width, C, -1, COLUMNS + 1
        )
        inputs = _load_pixels(x + offsets, mask & (row < height), left, width, C, 0, COLUMNS)
        window = (below, center, above)
        for column in tl.static_range(COLUMNS):
            total, new_grad_taps = zeros, ()
            for tap in tl.static_range(9):
                gradient = window[tap // 3][column + 2 - tap % 3]
                total += taps[tap] * gradient
                new_grad_taps += (grad_taps[tap] + inputs[column] * gradient,)
            grad_taps = new_grad_taps
            grad_bias += center[column + 1]
            tl.store(grad_x + offsets + column * C, total, mask & (row < height) & (left + column < width))
        above, center = center, below
        offsets += width * C
        row += 1
    slot = tl.program_id(0) // ((C + BLOCK_C - 1) // BLOCK_C) * tl.num_programs(1) + tl.program_id(1)
    store_parameter_gradients(partials, slot, channels, C, grad_taps, grad_bias)


def _get_launch_arguments(
    kernel: str, x: Tensor, min_rows: int
) -> tuple[tuple[int, int], int, dict[str, Any]]:
    """Return the grid, the number of programs that share a channel, and the kernel's size arguments."""
    layer_count, batch_size, height, width, channel_count = x.shape
    config = get_config(kernel, channel_count)
    channel_tile_count = triton.cdiv(channel_count, config["BLOCK_C"])
    strip_count = batch_size * triton.cdiv(width, config["COLUMNS"])
    program_count = triton.cdiv(layer_count * channel_tile_count * strip_count, config["BLOCK_S"])
    strip_height = triton.cdiv(height, get_split_count(kernel, program_count, height, min_rows))
    split_count = triton.cdiv(strip_count * triton.cdiv(height, strip_height), config["BLOCK_S"])
    sizes = dict(zip(_RUN_TIME_SIZES, (batch_size, height, width, strip_height), strict=True))
    return (
        (split_count * channel_tile_count, layer_count),
        split_count,
        {**sizes, "C": channel_count, **config},
    )


def run_depthwise_forward(x: Tensor, parameters: Tensor, output: Tensor) -> Tensor:
    grid, _, options = _get_launch_arguments("depthwise_forward", x, 2)
    _compute_depthwise_kernel[grid](x, parameters, output, **options)
    return output


def run_depthwise_backward(grad_output: Tensor, x: Tensor, parameters: Tensor, grad_x: Tensor) -> Tensor:
    """Write `grad_x`, and return the partial sums for `parameters`."""
    grid, split_count, options = _get_launch_arguments("depthwise_backward", x, 4)
    partials = allocate_partials(x, split_count, *parameters.shape)
    _compute_depthwise_gradient_kernel[grid](grad_output, x, parameters, grad_x, partials, **options)
    return partials
