"""Averages the logits of overlapping tiles, as mmseg's sliding window does, without those of the image."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..tiling import TileGrid
from .argmax import compute_argmax_in_place

_MAX_BAND_ELEMENTS = 1 << 26
_MIN_TILES_PER_STRIP = 4  # the tiles on the border of two strips are predicted for both


def merge_logits(
    grid: TileGrid,
    compute_logits: Callable[[np.ndarray], Iterator[Tensor]],
    class_count: int,
    dtype: np.dtype,
) -> np.ndarray:
    """Return the image's label map. `compute_logits` yields (classes, h, w) logits for tile indices.

    Logits are summed in a band with the height of a tile, which moves down the image. If that band would be
    too large, the image is divided into vertical strips.
    """
    (height, width), (tile_height, tile_width) = grid.image_shape, grid.tile_shape
    strip_width = max(_MAX_BAND_ELEMENTS // (class_count * tile_height), _MIN_TILES_PER_STRIP * tile_width)
    labels = np.empty((height, width), dtype)
    for left in range(0, width, strip_width):
        right = min(left + strip_width, width)
        indices = grid.find_tiles(np.array([left, 0, right, height]))
        columns = grid.columns[indices[: len(indices) // len(grid.rows)]]
        _fill_strip(labels[:, left:right], grid.rows, columns - left, compute_logits(indices))
    return labels


def _fill_strip(labels: np.ndarray, rows: np.ndarray, columns: np.ndarray, tiles: Iterator[Tensor]) -> None:
    """Fill `labels` from `tiles`, the logits for each of `rows` and `columns` in row-major order."""
    (height, width), band_height, band = labels.shape, rows[0, 1], torch.empty(0)
    for top, next_top in zip(rows[:, 0], [*rows[1:, 0], height], strict=True):
        for (left, right), logits in zip(columns, islice(tiles, len(columns)), strict=True):
            if not len(band):
                band = logits.new_zeros(len(logits), band_height, width, dtype=torch.float32)
            start, end = max(left, 0), min(right, width)
            band[..., start:end] += logits[:, :band_height, start - left : end - left]
        row_count = next_top - top  # no later tile covers these rows
        labels[top:next_top] = compute_argmax_in_place(band[:, :row_count].transpose(0, 1)).cpu()
        for plane in band:
            plane[:row_count] = 0
            plane.copy_(plane.roll(-row_count, 0))
