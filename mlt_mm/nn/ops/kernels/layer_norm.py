"""LayerNorm(x + scale[image] * update): a residual connection, drop path and the norm in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .reduction import allocate_partials
from .tiles import load_row, load_tile, store_column_sums, store_tile
from .tuning import get_config, get_split_count, pad_width


@triton.jit
def normalize_rows(values: tensor, channels: tensor, eps: tensor, C: tl.constexpr) -> tuple:
    """Return the rows with zero mean and unit variance over their `C` channels, and each row's 1 / std."""
    centered = tl.where(channels[None, :] < C, values - tl.sum(values, 1, keep_dims=True) * (1.0 / C), 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) * (1.0 / C) + eps)
    return centered * inverse_std, inverse_std


@triton.jit
def _load_sum(
    x: tensor,
    update: tensor,
    scales: tensor,
    rows: tensor,
    row_count: tensor,
    scaled_image_rows: tensor,
    channels: tensor,
    C: tl.constexpr,
) -> tuple:
    """`scaled_image_rows` is 0 without drop path: a run-time switch saves compiling a second kernel."""
    values = load_tile(x, rows, row_count, C, channels, C).to(tl.float32)
    images = rows // tl.maximum(scaled_image_rows, 1)
    scale = tl.load(scales + images, (rows < row_count) & (scaled_image_rows > 0), 1.0)[:, None]
    if update is not None:
        values += scale * load_tile(update, rows, row_count, C, channels, C).to(tl.float32)
    return values, scale


@triton.jit(do_not_specialize=["scales", "row_count", "scaled_image_rows"])
def _compute_layer_norm_kernel(
    x: tensor,
    update: tensor,
    scales: tensor,
    affine: tensor,
    output: tensor,
    eps: tensor,
    row_count: tensor,
    scaled_image_rows: tensor,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    rows, channels = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_C)
    values, _ = _load_sum(x, update, scales, rows, row_count, scaled_image_rows, channels, C)
    standardized, _ = normalize_rows(values, channels, eps, C)
    result = standardized * load_row(affine, channels, C) + load_row(affine + C, channels, C)
    store_tile(output, rows, row_count, C, channels, C, result)


@triton.jit(do_not_specialize=["scales", "row_count", "scaled_image_rows"])
def _compute_layer_norm_gradient_kernel(
    grad_output: tensor,
    x: tensor,
    update: tensor,
    scales: tensor,
    affine: tensor,
    grad_x: tensor,
    grad_update: tensor,
    partials: tensor,
    eps: tensor,
    row_count: tensor,
    scaled_image_rows: tensor,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    channels = tl.arange(0, BLOCK_C)
    weight = load_row(affine, channels, C)
    grad_weight = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    grad_bias = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for start in range(tl.program_id(0) * BLOCK_M, row_count, tl.num_programs(0) * BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        gradient = load_tile(grad_output, rows, row_count, C, channels, C).to(tl.float32)
        values, scale = _load_sum(x, update, scales, rows, row_count, scaled_image_rows, channels, C)
        standardized, inverse_std = normalize_rows(values, channels, eps, C)
        grad_weight += gradient * standardized
        grad_bias += gradient
        gradient *= weight
        along_input = tl.sum(gradient * standardized, 1, keep_dims=True) * standardized
        gradient = (gradient - (along_input + tl.sum(gradient, 1, keep_dims=True)) * (1.0 / C)) * inverse_std
        store_tile(grad_x, rows, row_count, C, channels, C, gradient)
        if scaled_image_rows > 0:
            store_tile(grad_update, rows, row_count, C, channels, C, gradient * scale)
    partials += tl.program_id(0) * 2 * C
    store_column_sums(partials, channels, C, grad_weight)
    store_column_sums(partials + C, channels, C, grad_bias)


def _get_options(kernel: str, x: Tensor, scales: Tensor | None, affine: Tensor) -> dict[str, Any]:
    width = x.shape[-1]
    config, row_count = get_config(kernel, width), x.numel() // width
    return {
        "scales": affine if scales is None else scales,  # any float32 pointer; it is not read
        "affine": affine,
        "row_count": row_count,
        "scaled_image_rows": 0 if scales is None else row_count // len(x),
        "C": width,
        "BLOCK_M": config["TILE"] // pad_width(width),
        "BLOCK_C": pad_width(width),
        "num_warps": config["num_warps"],
    }


def run_norm_forward(x: Tensor, update: Tensor, scales: Tensor | None, affine: Tensor, eps: float) -> Tensor:
    """`affine` is the norm's weight and bias, stacked."""
    output, options = torch.empty_like(x), _get_options("norm_forward", x, scales, affine)
    grid = (triton.cdiv(options["row_count"], options["BLOCK_M"]),)
    _compute_layer_norm_kernel[grid](x, update, output=output, eps=eps, **options)
    return output


def run_norm_backward(
    grad_output: Tensor, x: Tensor, update: Tensor | None, scales: Tensor | None, affine: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `x` and `update` (one tensor without `scales`), and `affine`'s partial sums."""
    options = _get_options("norm_backward", x, scales, affine)
    split_count = get_split_count("norm_backward", 1, options["row_count"], 4 * options["BLOCK_M"])
    grad_x, partials = torch.empty_like(x), allocate_partials(x, split_count, *affine.shape)
    grad_update = grad_x if scales is None else torch.empty_like(x)
    outputs = {"grad_x": grad_x, "grad_update": grad_update, "partials": partials}
    _compute_layer_norm_gradient_kernel[(split_count,)](grad_output, x, update, eps=eps, **outputs, **options)
    return grad_x, grad_update, partials
