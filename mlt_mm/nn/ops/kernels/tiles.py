"""Masked loads and stores of a row-major matrix's tiles, for use inside kernels."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def load_tile(
    matrix: tensor, rows: tensor, row_count: tensor, stride: tensor, columns: tensor, column_count: tensor
) -> tensor:
    """Load matrix[rows, columns], with zeros past `row_count` and `column_count`."""
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * stride + columns[None, :], mask, 0.0)


@triton.jit
def store_tile(
    matrix: tensor,
    rows: tensor,
    row_count: tensor,
    stride: tensor,
    columns: tensor,
    column_count: tensor,
    values: tensor,
) -> None:
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(matrix + rows.to(tl.int64)[:, None] * stride + columns[None, :], values, mask)


@triton.jit
def load_row(vector: tensor, columns: tensor, column_count: tensor) -> tensor:
    """Load a (1, n) float32 tile, which broadcasts over the rows of another."""
    return tl.load(vector + columns[None, :], columns[None, :] < column_count, 0.0).to(tl.float32)


@triton.jit
def store_column_sums(vector: tensor, columns: tensor, column_count: tensor, values: tensor) -> None:
    tl.store(vector + columns, tl.sum(values, 0), columns < column_count)


@triton.jit
def get_split_range(split: tensor, split_count: tensor, row_count: tensor, BLOCK: tl.constexpr) -> tuple:
    """Return the first row of a split, and the end of its rows. Splits are whole tiles of `BLOCK` rows."""
    length = tl.cdiv(tl.cdiv(row_count, BLOCK), split_count) * BLOCK
    return split * length, tl.minimum((split + 1) * length, row_count)
