"""Single-head attention of many queries to few keys (Eq. 5 and 6), with the query projection fused in.

The softmax is computed online, as in FlashAttention. The gradient of the keys and values is also split over
the queries: one image has only a few tiles of keys, which would leave most of the GPU idle.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .reduction import allocate_partials, sum_partials
from .tiles import get_split_range, load_row, load_tile, store_tile
from .tuning import get_config, get_split_count, pad_width

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def locate_tile(row_count: tensor, BLOCK: tl.constexpr) -> tuple:
    """Return this program's image index and rows. Only the grid's first axis may exceed 65,535."""
    tile_count = tl.cdiv(row_count, BLOCK)
    image = (tl.program_id(0) // tile_count).to(tl.int64)
    return image, tl.program_id(0) % tile_count * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_keys_values(
    keys_values: tensor, regions: tensor, region_count: tensor, channels: tensor, D: tl.constexpr
) -> tuple:
    keys = load_tile(keys_values, regions, region_count, 2 * D, channels, D)
    return keys, load_tile(keys_values + D, regions, region_count, 2 * D, channels, D)


@triton.jit(do_not_specialize=["token_count", "region_count"])
def _compute_attention_kernel(
    compressed: tensor,
    query_weight: tensor,
    query_bias: tensor,
    keys_values: tensor,
    output: tensor,
    saved_queries: tensor,
    log_sums: tensor,
    scale: tensor,
    token_count: tensor,
    region_count: tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    image, tokens = locate_tile(token_count, BLOCK_M)
    channels, offset = tl.arange(0, BLOCK_D), image * token_count * D
    keys_values += image * region_count * 2 * D
    inputs = load_tile(compressed + offset, tokens, token_count, D, channels, D)
    projected = tl.dot(inputs, tl.trans(load_tile(query_weight, channels, D, D, channels, D)))
    queries = (projected + load_row(query_bias, channels, D)).to(inputs.dtype)
    if saved_queries is not None:
        store_tile(saved_queries + offset, tokens, token_count, D, channels, D, queries)
    maximum = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    denominator = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, region_count, BLOCK_N):
        regions = start + tl.arange(0, BLOCK_N)
        keys, values = _load_keys_values(keys_values, regions, region_count, channels, D)
        logits = tl.dot(queries, tl.trans(keys)) * (scale * LOG2_E)
        logits = tl.where(regions[None, :] < region_count, logits, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(logits, 1))
        weights, correction = tl.exp2(logits - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
        denominator = denominator * correction + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * correction[:, None])
        maximum = new_maximum
    store_tile(output + offset, tokens, token_count, D, channels, D, total * (1.0 / denominator)[:, None])
    if log_sums is not None:
        tl.store(
            log_sums + image * token_count + tokens, maximum + tl.log2(denominator), tokens < token_count
        )


@triton.jit(do_not_specialize=["token_count", "region_count"])
def _compute_query_gradient_kernel(
    grad_output: tensor,
    saved_queries: tensor,
    keys_values: tensor,
    log_sums: tensor,
    output_dots: tensor,
    output: tensor,
    grad_queries: tensor,
    scale: tensor,
    token_count: tensor,
    region_count: tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Also writes `output_dots`, each token's dot product of the output and its gradient."""
    image, tokens = locate_tile(token_count, BLOCK_M)
    channels, offset = tl.arange(0, BLOCK_D), image * token_count * D
    keys_values += image * region_count * 2 * D
    queries = load_tile(saved_queries + offset, tokens, token_count, D, channels, D)
    gradient = load_tile(grad_output + offset, tokens, token_count, D, channels, D)
    attended = load_tile(output + offset, tokens, token_count, D, channels, D)
    output_dot = tl.sum(gradient.to(tl.float32) * attended.to(tl.float32), 1)
    tl.store(output_dots + image * token_count + tokens, output_dot, tokens < token_count)
    log_sum = tl.load(log_sums + image * token_count + tokens, tokens < token_count, 0.0)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, region_count, BLOCK_N):
        regions = start + tl.arange(0, BLOCK_N)
        keys, values = _load_keys_values(keys_values, regions, region_count, channels, D)
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * (scale * LOG2_E) - log_sum[:, None])
        weights = tl.where(regions[None, :] < region_count, weights, 0.0)
        grad_logits = weights * (tl.dot(gradient, tl.trans(values)) - output_dot[:, None])
        total = tl.dot(grad_logits.to(keys.dtype), keys, total)
    store_tile(grad_queries + offset, tokens, token_count, D, channels, D, total * scale)


@triton.jit
def store_region_split(
    output: tensor,
    partials: tensor,
    image: tensor,
    batch_size: tensor,
    regions: tensor,
    region_count: tensor,
    stride: tl.constexpr,
    channels: tensor,
    D: tl.constexpr,
    values: tensor,
) -> None:
    """Store the result of one split of the tokens (the grid's second axis). A single split is final."""
    if tl.num_programs(1) == 1:
        store_tile(output + image * region_count * stride, regions, region_count, stride, channels, D, values)
    else:
        offset = (tl.program_id(1) * batch_size + image) * region_count * stride
        store_tile(partials + offset, regions, region_count, stride, channels, D, values)


@triton.jit(do_not_specialize=["batch_size", "token_count", "region_count"])
def _compute_key_gradient_kernel(
    grad_output: tensor,
    saved_queries: tensor,
    keys_values: tensor,
    log_sums: tensor,
    output_dots: tensor,
    grad_keys_values: tensor,
    partials: tensor,
    batch_size: tensor,
    scale: tensor,
    token_count: tensor,
    region_count: tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    image, regions = locate_tile(region_count, BLOCK_N)
    channels, offset = tl.arange(0, BLOCK_D), image * token_count * D
    keys_values += image * region_count * 2 * D
    keys, values = _load_keys_values(keys_values, regions, region_count, channels, D)
    grad_keys = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    grad_values = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    first, end = get_split_range(tl.program_id(1), tl.num_programs(1), token_count, BLOCK_M)
    for start in range(first, end, BLOCK_M):
        # Tokens past the end have a zero gradient, and rows past `region_count` are not stored.
        tokens = start + tl.arange(0, BLOCK_M)
        queries = load_tile(saved_queries + offset, tokens, token_count, D, channels, D)
        gradient = load_tile(grad_output + offset, tokens, token_count, D, channels, D)
        log_sum = load_row(log_sums + image * token_count, tokens, token_count)
        output_dot = load_row(output_dots + image * token_count, tokens, token_count)
        weights = tl.exp2(tl.dot(keys, tl.trans(queries)) * (scale * LOG2_E) - log_sum)
        grad_values = tl.dot(weights.to(gradient.dtype), gradient, grad_values)
        grad_logits = weights * (tl.dot(values, tl.trans(gradient)) - output_dot)
        grad_keys = tl.dot(grad_logits.to(queries.dtype), queries, grad_keys)
    grad_keys *= scale
    store_region_split(
        grad_keys_values, partials, image, batch_size, regions, region_count, 2 * D, channels, D, grad_keys
    )
    store_region_split(
        grad_keys_values + D,
        partials + D,
        image,
        batch_size,
        regions,
        region_count,
        2 * D,
        channels,
        D,
        grad_values,
    )


def allocate_region_splits(kernel: str, output: Tensor, token_count: int) -> tuple[tuple[int, int], Tensor]:
    """Return the grid and the buffer of partial sums for a kernel that calls `store_region_split`."""
    program_count = len(output) * triton.cdiv(output.shape[1], get_config(kernel)["BLOCK_N"])
    split_count = get_split_count(kernel, program_count, token_count, 256)
    shape = (split_count, *output.shape) if split_count > 1 else (1,)
    return (program_count, split_count), allocate_partials(output, *shape)


def reduce_region_splits(output: Tensor, partials: Tensor) -> Tensor:
    return output if len(partials) == 1 else sum_partials(partials, outputs=[output])[0]


def _get_sizes(queries: Tensor, keys_values: Tensor) -> tuple[int, int, int, int]:
    return queries.shape[1], keys_values.shape[1], queries.shape[2], pad_width(queries.shape[2])


def run_attention_forward(
    compressed: Tensor, weight: Tensor, bias: Tensor, keys_values: Tensor, scale: float, needs_gradient: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(B, n, d), (B, m, 2d) → (B, n, d). For the backward pass, also the queries and the log₂-sum-exp."""
    output, config = torch.empty_like(compressed), get_config("attention_forward")
    queries = torch.empty_like(compressed) if needs_gradient else None
    log_sums = compressed.new_empty(compressed.shape[:2], dtype=torch.float32) if needs_gradient else None
    sizes = _get_sizes(compressed, keys_values)
    grid = (len(compressed) * triton.cdiv(sizes[0], config["BLOCK_M"]),)
    _compute_attention_kernel[grid](
        compressed, weight, bias, keys_values, output, queries, log_sums, scale, *sizes, **config
    )
    return output, queries, log_sums


def run_attention_backward(
    grad_output: Tensor, queries: Tensor, keys_values: Tensor, output: Tensor, log_sums: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `queries` and `keys_values`."""
    grad_queries, grad_keys_values = torch.empty_like(queries), torch.empty_like(keys_values)
    inputs = grad_output, queries, keys_values, log_sums, torch.empty_like(log_sums)
    sizes, config = _get_sizes(queries, keys_values), get_config("attention_query_gradient")
    program_count = len(queries) * triton.cdiv(sizes[0], config["BLOCK_M"])
    _compute_query_gradient_kernel[(program_count,)](*inputs, output, grad_queries, scale, *sizes, **config)
    grid, partials = allocate_region_splits("attention_key_gradient", grad_keys_values, sizes[0])
    config = get_config("attention_key_gradient")
    _compute_key_gradient_kernel[grid](
        *inputs, grad_keys_values, partials, len(queries), scale, *sizes, **config
    )
    return grad_queries, reduce_region_splits(grad_keys_values, partials)
