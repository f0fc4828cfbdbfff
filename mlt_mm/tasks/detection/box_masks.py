"""Instance masks that are pasted and encoded only within their boxes, with the same pixels as in mmdet."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...metrics.rle import RLE, encode_region

_STRIP_PIXELS = 1 << 18
# For each cell along a side of the mask: a bound on the difference between two roundings of an interpolation.
_ROUNDING_ERROR = 4e-7


@dataclass(frozen=True, eq=False)
class BoxMask:
    probabilities: np.ndarray  # (h, w) float32, which span `box`
    box: np.ndarray  # float32: left, top, right, bottom
    margin: float  # the pixels around `box` that are pasted too
    threshold: float
    image_shape: tuple[int, int]
    flipped_axes: tuple[int, ...] = ()  # of the pasted (H, W) bitmap


class BoxMaskList(list[BoxMask]):
    """One or more masks of one image."""

    @cached_property
    def rles(self) -> list[RLE]:
        return [
            encode_region(region, origin, *self[0].image_shape) for region, origin in self._paste_regions()
        ]

    def to_bitmaps(self, device: torch.device) -> Tensor:
        """Return the (N, H, W) bool tensor that mmdet returns."""
        bitmaps = np.zeros((len(self), *self[0].image_shape), bool)
        for bitmap, (region, (left, top)) in zip(bitmaps, self._paste_regions(), strict=True):
            bitmap[top : top + region.shape[0], left : left + region.shape[1]] = region
        return torch.from_numpy(bitmaps).to(device)

    def _paste_regions(self) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
        """Yield the bool array for the region around each box, and the (x, y) of its top left corner."""
        (height, width), (row_count, column_count) = self[0].image_shape, self[0].probabilities.shape
        boxes, margins = np.array([mask.box for mask in self]), np.ceil([mask.margin for mask in self])
        columns = _list_pixels(boxes[:, 0], boxes[:, 2], margins, width, column_count)
        rows = _list_pixels(boxes[:, 1], boxes[:, 3], margins, height, row_count)
        for mask, x, y in zip(self, columns, rows, strict=True):
            region = _compute_bitmap(mask, x, y).T
            top = height - y.first - region.shape[0] if 0 in mask.flipped_axes else y.first
            left = width - x.first - region.shape[1] if 1 in mask.flipped_axes else x.first
            yield np.flip(region, mask.flipped_axes) if mask.flipped_axes else region, (left, top)


class _Pixels(NamedTuple):
    """The pasted pixels along one axis of one box."""

    first: int
    coordinates: np.ndarray  # of their centers: -1 at the start of the box, and 1 at its end
    cells: np.ndarray  # (pixels, 2): the two nearest cells of the mask
    weights: np.ndarray  # (pixels, 2): 0 for a cell outside the mask

    def interpolate(self, values: np.ndarray, part: slice = slice(None)) -> np.ndarray:
        """Resample the rows of `values`, one for each cell, at `part` of the pixels."""
        cells = self.cells[part].ravel()
        arrays = cells, values, np.arange(0, len(cells), 2), self.weights[part].ravel()
        indices, rows, offsets, weights = map(torch.from_numpy, arrays)
        return F.embedding_bag(indices, rows, offsets, mode="sum", per_sample_weights=weights).numpy()


@np.errstate(divide="ignore", invalid="ignore")  # a box may be empty, or not finite
def _list_pixels(
    starts: np.ndarray, ends: np.ndarray, margins: np.ndarray, image_size: int, cell_count: int
) -> list[_Pixels]:
    """Compute the pixels of all boxes at once: for a small box, numpy's overhead exceeds its work."""
    bounds = np.floor(starts) - margins, np.ceil(ends) + margins
    firsts, stops = np.nan_to_num(bounds).clip(0, image_size).astype(int)
    counts = np.maximum(stops - firsts, 0)
    offsets = counts.cumsum() - counts
    centers = (np.arange(counts.sum()) + (firsts - offsets).repeat(counts)).astype(np.float32) + 0.5
    coordinates = (centers - starts.repeat(counts)) / (ends - starts).repeat(counts) * 2 - 1
    coordinates[np.isinf(coordinates)] = 0  # as in mmdet
    positions = (coordinates + 1) * (cell_count / 2) - 0.5
    lower = np.floor(positions)
    cells = np.stack([lower, lower + 1], axis=1).astype(np.int64)
    weights = np.stack([lower + 1 - positions, positions - lower], axis=1) * (
        (cells >= 0) & (cells < cell_count)
    )
    cells = cells.clip(0, cell_count - 1)
    parts = map(slice, offsets.tolist(), (offsets + counts).tolist())
    return [
        _Pixels(first, coordinates[part], cells[part], weights[part])
        for first, part in zip(firsts.tolist(), parts, strict=True)
    ]


def _compute_bitmap(mask: BoxMask, x: _Pixels, y: _Pixels) -> np.ndarray:
    """Return `grid_sample(probabilities) >= threshold` for each of `x` (first axis) and `y` (second axis).

    Interpolating one axis at a time is much faster, but rounds differently. So the few values that are close
    to the threshold are sampled again.
    """
    is_set = np.empty((len(x.cells), len(y.cells)), bool)
    if not is_set.size:
        return is_set
    tolerance = _ROUNDING_ERROR * max(mask.probabilities.shape)
    cell_columns = y.interpolate(mask.probabilities).T.copy()
    strip_width = max(_STRIP_PIXELS // len(y.cells), 1)
    for start in range(0, len(is_set), strip_width):
        part = slice(start, start + strip_width)
        values = x.interpolate(cell_columns, part)
        strip = np.greater_equal(values, mask.threshold + tolerance, out=is_set[part])
        is_candidate = values >= mask.threshold - tolerance
        if np.count_nonzero(is_candidate) > np.count_nonzero(strip):
            columns, rows = np.divmod(np.flatnonzero(is_candidate != strip), len(y.cells))
            grid = np.column_stack([x.coordinates[part][columns], y.coordinates[rows]])
            source, points = (torch.from_numpy(array[None, None]) for array in (mask.probabilities, grid))
            samples = F.grid_sample(source, points, align_corners=False).numpy()
            strip[columns, rows] = samples.ravel() >= np.float32(mask.threshold)
    return is_set
