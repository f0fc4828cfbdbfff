"""Pyramid pooling (Eq. 3, first line) as a multiplication by a 0/1 matrix that is built in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ...pooling import PyramidBins
from .attention import allocate_region_splits, locate_tile, reduce_region_splits, store_region_split
from .tiles import get_split_range, load_tile, store_tile
from .tuning import get_config, pad_width

_BOX_TILE = 128


class RegionBoxes(NamedTuple):
    """The regions of the pyramid on feature maps of one size."""

    pyramid: PyramidBins
    height: int
    width: int
    table: Tensor  # (m, 4): top, height, left, width


@triton.jit(do_not_specialize=["bin_count", "region_count", "height", "width"])
def _compute_boxes_kernel(
    pair_indices: tensor,
    bin_indices: tensor,
    level_sizes: tensor,
    table: tensor,
    bin_count: tensor,
    region_count: tensor,
    height: tensor,
    width: tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Compute each region's box from the buffers of `PyramidBins`."""
    regions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = regions < region_count
    cell = tl.load(pair_indices + regions, mask, 0)
    for axis in tl.static_range(2):
        bins = cell // bin_count if axis == 0 else cell % bin_count
        length = height if axis == 0 else width
        index, level_size = tl.load(bin_indices + bins), tl.load(level_sizes + bins)
        start = index * length // level_size
        tl.store(table + 4 * regions + 2 * axis, start, mask)
        tl.store(table + 4 * regions + 2 * axis + 1, tl.cdiv((index + 1) * length, level_size) - start, mask)


@triton.jit
def _load_boxes(table: tensor, regions: tensor, region_count: tensor) -> tuple:
    """Entries past `region_count` repeat the last region."""
    boxes = table + 4 * tl.minimum(regions, region_count - 1)
    return tl.load(boxes), tl.load(boxes + 1), tl.load(boxes + 2), tl.load(boxes + 3)


@triton.jit
def _is_within(index: tensor, start: tensor, length: tensor) -> tensor:
    """Test start <= index < start + length with one comparison: a negative difference wraps around."""
    return (index - start).to(tl.uint32, bitcast=True) < length.to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["batch_size", "height", "width", "region_count"])
def _pool_forward_kernel(
    x: tensor,
    output: tensor,
    partials: tensor,
    batch_size: tensor,
    table: tensor,
    height: tensor,
    width: tensor,
    region_count: tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    image, regions = locate_tile(region_count, BLOCK_N)
    channels = tl.arange(0, BLOCK_D)
    top, box_height, left, box_width = _load_boxes(table, regions, region_count)
    x += image * height * width * D
    first_token, end_token = tl.min(top) * width, tl.max(top + box_height) * width
    first, end = get_split_range(tl.program_id(1), tl.num_programs(1), end_token - first_token, BLOCK_M)
    total = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for start in range(first_token + first, first_token + end, BLOCK_M):
        tokens = start + tl.arange(0, BLOCK_M)
        values = load_tile(x, tokens, end_token, D, channels, D)
        # A range of rows is a range of tokens.
        is_member = _is_within(tokens[None, :], (top * width)[:, None], (box_height * width)[:, None])
        is_member &= _is_within((tokens % width)[None, :], left[:, None], box_width[:, None])
        total = tl.dot(tl.where(is_member, 1.0, 0.0).to(values.dtype), values, total)
    total *= (1.0 / (box_height * box_width).to(tl.float32))[:, None]
    store_region_split(output, partials, image, batch_size, regions, region_count, D, channels, D, total)


@triton.jit(do_not_specialize=["height", "width", "region_count"])
def _pool_backward_kernel(
    grad_pooled: tensor,
    grad_queries: tensor,
    query_weight: tensor,
    grad_x: tensor,
    table: tensor,
    height: tensor,
    width: tensor,
    region_count: tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token_count = height * width
    image, tokens = locate_tile(token_count, BLOCK_M)
    channels, offset = tl.arange(0, BLOCK_D), image * token_count * D
    grad_pooled += image * region_count * D
    rows, columns = tokens // width, tokens % width
    total = tl.dot(
        load_tile(grad_queries + offset, tokens, token_count, D, channels, D),
        load_tile(query_weight, channels, D, D, channels, D),
    )
    for start in range(0, region_count, BLOCK_N):
        regions = start + tl.arange(0, BLOCK_N)
        top, box_height, left, box_width = _load_boxes(table, regions, region_count)
        gradient = load_tile(grad_pooled, regions, region_count, D, channels, D)
        is_member = _is_within(rows[:, None], top[None, :], box_height[None, :])
        is_member &= _is_within(columns[:, None], left[None, :], box_width[None, :])
        weights = tl.where(is_member, (1.0 / (box_height * box_width).to(tl.float32))[None, :], 0.0)
        total = tl.dot(weights.to(gradient.dtype), gradient, total)
    store_tile(grad_x + offset, tokens, token_count, D, channels, D, total)


def compute_region_boxes(pyramid: PyramidBins, height: int, width: int) -> RegionBoxes:
    region_count = len(pyramid.pair_indices)
    table = pyramid.pair_indices.new_empty(region_count, 4, dtype=torch.int32)
    buffers, sizes = (
        (pyramid.pair_indices, pyramid.bin_index, pyramid.level_size),
        (len(pyramid.bin_index), region_count, height, width),
    )
    _compute_boxes_kernel[(triton.cdiv(region_count, _BOX_TILE),)](*buffers, table, *sizes, _BOX_TILE)
    return RegionBoxes(pyramid, height, width, table)


def _get_sizes(boxes: RegionBoxes, x: Tensor) -> tuple:
    return boxes.table, boxes.height, boxes.width, len(boxes.table), x.shape[2], pad_width(x.shape[2])


def run_pool_forward(x: Tensor, boxes: RegionBoxes) -> Tensor:
    """(B, height · width, d) → (B, m, d)."""
    output = x.new_empty(len(x), len(boxes.table), x.shape[2])
    grid, partials = allocate_region_splits("pool_forward", output, x.shape[1])
    _pool_forward_kernel[grid](
        x, output, partials, len(x), *_get_sizes(boxes, x), **get_config("pool_forward")
    )
    return reduce_region_splits(output, partials)


def run_pool_backward(
    grad_pooled: Tensor, grad_queries: Tensor, query_weight: Tensor, boxes: RegionBoxes
) -> Tensor:
    """Return the gradient of the compressed tokens, through both the pooling and the queries."""
    grad_x, config = torch.empty_like(grad_queries), get_config("pool_backward")
    grid = (len(grad_x) * triton.cdiv(grad_x.shape[1], config["BLOCK_M"]),)
    _pool_backward_kernel[grid](
        grad_pooled, grad_queries, query_weight, grad_x, *_get_sizes(boxes, grad_x), **config
    )
    return grad_x
