"""The position encoding's gate, and CIM's 3×3 average pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .tuning import pad_width

_TILE = 1024  # elements


@triton.jit
def _compute_gate_kernel(
    x: tensor,
    logits: tensor,
    output: tensor,
    grad_output: tensor,
    grad_logits: tensor,
    element_count: tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Compute x · sigmoid(logits), or with `grad_output` its gradients: that of `x` goes to `output`."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < element_count
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    gate = tl.sigmoid(tl.load(logits + offsets, mask, 0.0).to(tl.float32))
    if grad_output is None:
        tl.store(output + offsets, values * gate, mask)
    else:
        grad_x = tl.load(grad_output + offsets, mask, 0.0).to(tl.float32) * gate
        tl.store(output + offsets, grad_x, mask)
        tl.store(grad_logits + offsets, grad_x * values * (1.0 - gate), mask)


def run_gate(
    x: Tensor, logits: Tensor, grad_output: Tensor | None = None, grad_logits: Tensor | None = None
) -> Tensor:
    output = torch.empty_like(x)
    _compute_gate_kernel[(triton.cdiv(x.numel(), _TILE),)](
        x, logits, output, grad_output, grad_logits, x.numel(), _TILE
    )
    return output


@triton.jit
def _get_window_length(index: tensor, length: tensor) -> tensor:
    return 1.0 + tl.where(index > 0, 1.0, 0.0) + tl.where(index < length - 1, 1.0, 0.0)


@triton.jit(do_not_specialize=["pixel_count", "height", "width"])
def _compute_average_pool_kernel(
    x: tensor,
    output: tensor,
    x_stride: tensor,
    output_stride: tensor,
    channel_count: tensor,
    pixel_count: tensor,
    height: tensor,
    width: tensor,
    IS_BACKWARD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Padding is not counted. The backward pass divides by each source's window, and adds to `output`."""
    pixels = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    channels = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    mask = (pixels < pixel_count) & (channels < channel_count)
    row, column = pixels // width % height, pixels % width
    x += pixels.to(tl.int64) * x_stride + channels
    output += pixels.to(tl.int64) * output_stride + channels
    total = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for tap in tl.static_range(9):
        source_row, source_column = row + (tap // 3 - 1), column + (tap % 3 - 1)
        is_inside = (source_row >= 0) & (source_row < height) & (source_column >= 0) & (source_column < width)
        values = tl.load(x + ((tap // 3 - 1) * width + (tap % 3 - 1)) * x_stride, mask & is_inside, 0.0).to(
            tl.float32
        )
        if IS_BACKWARD:
            values *= 1.0 / (
                _get_window_length(source_row, height) * _get_window_length(source_column, width)
            )
        total += values
    if IS_BACKWARD:
        total += tl.load(output, mask, 0.0).to(tl.float32)
    else:
        total *= 1.0 / (_get_window_length(row, height) * _get_window_length(column, width))
    tl.store(output, total, mask)


def run_average_pool(x: Tensor, output: Tensor, *, is_backward: bool = False) -> Tensor:
    """Both are (B, H, W, C). `x`, or in the backward pass `output`, is a quarter of a tensor's channels."""
    batch_size, height, width, channel_count = x.shape
    block_c, pixel_count = min(32, pad_width(channel_count)), batch_size * height * width
    grid = triton.cdiv(pixel_count, _TILE // block_c), triton.cdiv(channel_count, block_c)
    strides = (channel_count, 4 * channel_count) if is_backward else (4 * channel_count, channel_count)
    sizes = *strides, channel_count, pixel_count, height, width
    _compute_average_pool_kernel[grid](x, output, *sizes, is_backward, _TILE // block_c, block_c)
    return output
