"""The sum of the partial results that a kernel's programs write."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import load_tile, store_column_sums
from .tuning import get_config


@triton.jit
def _sum_partials_kernel(
    partials: tl.tuple,
    outputs: tl.tuple,
    element_counts: tl.tuple,
    column_counts: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    for index in tl.static_range(len(partials)):
        column_count = column_counts[index]
        if (tile >= 0) & (tile * BLOCK_C < column_count):
            row_count = element_counts[index] // column_count
            columns = tile * BLOCK_C + tl.arange(0, BLOCK_C)
            total = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
            for start in range(0, row_count, BLOCK_M):
                rows = start + tl.arange(0, BLOCK_M)
                total += load_tile(partials[index], rows, row_count, column_count, columns, column_count)
            store_column_sums(outputs[index], columns, column_count, total)
        tile -= (column_count + BLOCK_C - 1) // BLOCK_C


def allocate_partials(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def sum_partials(*partials: Tensor, outputs: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """Sum each tensor over its first dimension, in one launch. The default outputs are float32."""
    outputs = outputs or [partial.new_empty(partial.shape[1:]) for partial in partials]
    config, column_counts = get_config("sum_partials"), tuple(output.numel() for output in outputs)
    grid = (sum(triton.cdiv(count, config["BLOCK_C"]) for count in column_counts),)
    # Triton specializes on a tuple's integers. Unlike row counts, these stay multiples of 16.
    element_counts = tuple(partial.numel() for partial in partials)
    _sum_partials_kernel[grid](partials, tuple(outputs), element_counts, column_counts, **config)
    return outputs
