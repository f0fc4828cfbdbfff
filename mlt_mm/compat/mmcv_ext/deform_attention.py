"""Multi-scale deformable attention (Zhu et al. 2021), which mmcv calls only for CUDA tensors.

It processes one level at a time, and samples again in the backward pass. mmcv's torch implementation keeps
the samples of all levels for each layer, which are 16 times the size of DINO's values.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import cast_to_full_precision, disable_autocast


def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, *, im2col_step: int
) -> Tensor:
    """value (B, keys, heads, C), locations (B, queries, heads, levels, points, 2) → (B, queries, heads·C)."""
    with disable_autocast(value):
        levels = _iter_levels(shapes, starts, *cast_to_full_precision(value, locations, weights))
        total: Any = sum(_compute_level_attention(*level) for level in levels)
    return total.to(value.dtype).contiguous()


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
    *,
    im2col_step: int,
) -> None:
    *inputs, grad_output = cast_to_full_precision(value, locations, weights, grad_output)
    outputs = _iter_levels(shapes, starts, grad_value, grad_locations, grad_weights)
    for level, views in zip(_iter_levels(shapes, starts, *inputs), outputs, strict=True):
        leaves = [tensor.detach().requires_grad_() for tensor in level]
        with torch.enable_grad(), disable_autocast(value):
            gradients = torch.autograd.grad(_compute_level_attention(*leaves), leaves, grad_output)
        for view, gradient in zip(views, gradients, strict=True):
            view.copy_(gradient)


def _iter_levels(
    shapes: Tensor, starts: Tensor, value: Tensor, locations: Tensor, weights: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each level's views of `value`, as (B, H, W, heads, C), of `locations` and of `weights`."""
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), starts.tolist(), strict=True)):
        keys = value[:, start : start + height * width]
        yield keys.unflatten(1, (height, width)), locations[:, :, :, level], weights[:, :, :, level]


def _compute_level_attention(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    feature_maps = value.permute(0, 3, 4, 1, 2).flatten(0, 1)
    grid = locations.transpose(1, 2).flatten(0, 1) * 2 - 1
    samples = F.grid_sample(feature_maps, grid, align_corners=False)  # (B·heads, C, queries, points)
    weighted_sum = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return weighted_sum.unflatten(0, (len(value), -1)).flatten(1, 2).transpose(1, 2)
