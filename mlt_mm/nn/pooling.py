"""Pyramid pooling (Eq. 3, first line) as matrix multiplications.

Adaptive average pooling is separable: PP_j(X) = R_j · X · C_jᵀ, where each row of R_j and of C_j averages
one bin. Unlike `adaptive_avg_pool2d`, this reads the feature map once for all levels.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Bins(NamedTuple):
    """The averaging matrices for one feature map size, with all levels stacked."""

    sizes: tuple[int, ...]
    rows: Tensor  # (sum(sizes), H)
    columns: Tensor  # (sum(sizes), W)
    pair_indices: Tensor  # (m,): each region's index among all (row bin, column bin) pairs
    stack_indices: Tensor  # (m,): each region's index in a flattened (max size, max size, level) tensor


class PyramidBins(nn.Module):
    """Computes the `Bins` of a feature map. A stage calls it once for all its blocks."""

    # For each bin of each level: its index in the level, and the level's size.
    bin_index: Tensor
    level_size: Tensor
    pair_indices: Tensor
    stack_indices: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        bin_index = [[i] for size in sizes for i in range(size)]
        level_size = [[size] for size in sizes for _ in range(size)]
        self.register_buffer("bin_index", torch.tensor(bin_index), persistent=False)
        self.register_buffer("level_size", torch.tensor(level_size), persistent=False)
        pair_indices, stack_indices = [], []
        for level, size in enumerate(sizes):
            first_bin = sum(sizes[:level])
            for i, j in product(range(size), repeat=2):
                pair_indices.append((first_bin + i) * sum(sizes) + first_bin + j)
                stack_indices.append((i * max(sizes) + j) * len(sizes) + level)
        self.register_buffer("pair_indices", torch.tensor(pair_indices), persistent=False)
        self.register_buffer("stack_indices", torch.tensor(stack_indices), persistent=False)

    def forward(self, x: Tensor) -> Bins:
        rows, columns = (self._compute_averaging_matrix(length, x.dtype) for length in x.shape[1:3])
        return Bins(self.sizes, rows, columns, self.pair_indices, self.stack_indices)

    def _compute_averaging_matrix(self, length: int, dtype: torch.dtype) -> Tensor:
        # torch's bins: bin i of p spans [floor(i·length / p), ceil((i + 1)·length / p)).
        start = self.bin_index * length // self.level_size
        end = ((self.bin_index + 1) * length + self.level_size - 1) // self.level_size
        pixel = torch.arange(length, device=start.device)
        return ((pixel >= start) & (pixel < end)).to(dtype) / (end - start)


def pool_pyramid(x: Tensor, bins: Bins) -> Tensor:
    """(B, H, W, C) → (B, m, C): the regions, level by level, each level in row-major order."""
    # `matmul` would transpose and copy x to fold the batch; `bmm` reads it without a copy.
    strips = torch.bmm(bins.rows.expand(x.shape[0], -1, -1), x.flatten(2))  # (B, sum(sizes), W·C)
    strips = strips.view(*strips.shape[:2], *x.shape[2:])  # in ONNX, `unflatten` would fix the batch size
    # One multiplication computes all pairs of bins, also the unused ones across levels, to save calls.
    return (bins.columns @ strips).flatten(1, 2).index_select(1, bins.pair_indices)


def stack_levels(regions: Tensor, bins: Bins) -> Tensor:
    """(B, m, C) → (B, p, p, levels · C): zero-pad each level to the largest size p, and stack them."""
    batch_size, _, channel_count = regions.shape
    max_size = max(bins.sizes)
    stacked = regions.new_zeros(batch_size, max_size * max_size * len(bins.sizes), channel_count)
    return stacked.index_copy(1, bins.stack_indices, regions).view(batch_size, max_size, max_size, -1)


def unstack_levels(stacked: Tensor, bins: Bins) -> Tensor:
    """Invert `stack_levels`."""
    slot_count = max(bins.sizes) ** 2 * len(bins.sizes)
    return stacked.reshape(stacked.shape[0], slot_count, -1).index_select(1, bins.stack_indices)
