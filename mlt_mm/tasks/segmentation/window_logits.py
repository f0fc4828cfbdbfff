"""An image's logits at the head's stride, and their mapping to the pixels of the original image.

mmseg resizes each window, averages the overlaps, removes the padding, reverts the flip and resizes again.
Each step is linear and separable, so their composition is one sparse matrix for each axis.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor


@dataclass(frozen=True)
class Axis:
    """The geometry of the rows or of the columns, in pixels of the network's input."""

    window_starts: list[int]
    window_size: int
    padding: tuple[int, int]  # before and after the image
    is_flipped: bool
    output_size: int  # in the original image

    @property
    def input_size(self) -> int:
        return self.window_starts[-1] + self.window_size

    @property
    def windows(self) -> list[slice]:
        return [slice(start, start + self.window_size) for start in self.window_starts]

    @property
    def unpadded(self) -> slice:
        return slice(self.padding[0], self.input_size - self.padding[1])

    def build_matrix(self, logit_size: int, align_corners: bool) -> Any:
        """Return the CSR matrix from the concatenated windows, of `logit_size` each, to the output pixels."""
        positions = np.add.outer(self.window_starts, np.arange(self.window_size)).ravel()
        entries = 1 / np.bincount(positions)[positions], (positions, np.arange(len(positions)))
        average = sparse.csr_array(entries)[self.unpadded][:: -1 if self.is_flipped else 1]
        resize_window = _build_resize_matrix(logit_size, self.window_size, align_corners)
        resize_windows = sparse.block_diag([resize_window] * len(self.window_starts), "csr")
        resize_image = _build_resize_matrix(average.shape[0], self.output_size, align_corners)
        return resize_image @ average @ resize_windows


@dataclass(frozen=True)
class WindowLogits:
    windows: list[Tensor]  # (classes, h, w) each, in row-major order. Whole-image inference has one.
    rows: Axis
    columns: Axis
    align_corners: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.windows[0]), self.rows.output_size, self.columns.output_size

    def resize(self) -> Tensor:
        """Return the logits for the original image, with the same operators and rounding as in mmseg."""
        rows, columns = self.rows, self.columns
        resized = (
            self._interpolate(window, rows.window_size, columns.window_size) for window in self.windows
        )
        if len(self.windows) == 1:
            logits = next(resized)
        else:
            size = self.shape[0], rows.input_size, columns.input_size
            logits = self.windows[0].new_zeros(size, dtype=torch.float32)
            counts = torch.zeros_like(logits[0])
            for region, window in zip(product(rows.windows, columns.windows), resized, strict=True):
                logits[:, region[0], region[1]] += window
                counts[region] += 1
            logits /= counts
        logits = logits[:, rows.unpadded, columns.unpadded]
        if flipped_dims := [dim for dim, axis in ((1, rows), (2, columns)) if axis.is_flipped]:
            logits = logits.flip(flipped_dims)
        return self._interpolate(logits, *self.shape[1:])

    def iterate_tiles(self, tile_height: int, tile_width: int) -> Iterator[Tensor]:
        """Yield the result of `resize` in row-major tiles, each as (columns, classes, rows).

        In this layout, both axes are resampled by weighted sums of long contiguous vectors.
        """
        (class_count, height, width), mosaic = self.windows[0].shape, self._build_mosaic()
        row_matrix = self.rows.build_matrix(height, self.align_corners)
        column_blocks = _split_matrix(
            self.columns.build_matrix(width, self.align_corners), tile_width, mosaic
        )
        classes = torch.arange(class_count, device=mosaic.device)[:, None]
        for indices, offsets, values in _split_matrix(row_matrix, tile_height, mosaic):
            # The block is repeated for each class. Rows with all classes would need a large kernel for each
            # image width, which torch compiles on a CPU and never frees.
            indices, offsets = indices + classes * mosaic.shape[1], offsets + classes * len(values)
            row_block = indices.flatten(), offsets.flatten(), values.repeat(class_count)
            band = _multiply_block(row_block, mosaic.flatten(0, 1)).T.contiguous()
            for column_block in column_blocks:
                yield _multiply_block(column_block, band).unflatten(1, (class_count, -1))

    def _build_mosaic(self) -> Tensor:
        """Return the windows side by side, as one contiguous tensor."""
        if len(self.windows) == 1:
            return self.windows[0].contiguous()
        class_count, height, width = self.windows[0].shape
        row_count, column_count = len(self.rows.window_starts), len(self.columns.window_starts)
        mosaic = self.windows[0].new_empty(class_count, row_count, height, column_count, width)
        for (row, column), window in zip(np.ndindex(row_count, column_count), self.windows, strict=True):
            mosaic[:, row, :, column] = window
        return mosaic.view(class_count, row_count * height, column_count * width)

    def _interpolate(self, logits: Tensor, *size: int) -> Tensor:
        if logits.shape[1:] == size:
            return logits
        return F.interpolate(logits[None], size, mode="bilinear", align_corners=self.align_corners)[0]


def _build_resize_matrix(input_size: int, output_size: int, align_corners: bool) -> Any:
    """Return the matrix of torch's linear interpolation, which rounds its positions to float32."""
    outputs = np.arange(output_size)
    if align_corners:
        positions = float(np.float32((input_size - 1) / max(output_size - 1, 1))) * outputs
    else:
        positions = float(np.float32(input_size / output_size)) * (outputs + 0.5) - 0.5
    fractions, lower = np.modf(positions.astype(np.float32).clip(0, input_size - 1))
    inputs = np.r_[lower, lower + 1].clip(max=input_size - 1).astype(int)
    entries = np.r_[1 - fractions, fractions], (np.tile(outputs, 2), inputs)
    return sparse.csr_array(entries, shape=(output_size, input_size))


def _split_matrix(matrix: Any, row_count: int, like: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return the column indices, row offsets and values of each `row_count` rows of the CSR `matrix`."""
    indices, offsets = (
        torch.from_numpy(array).to(like.device, torch.int64) for array in (matrix.indices, matrix.indptr)
    )
    values = torch.from_numpy(matrix.data).to(like)
    bounds = [*matrix.indptr[:-1:row_count].tolist(), len(values)]
    return [
        (indices[start:end], block_offsets - start, values[start:end])
        for start, end, block_offsets in zip(
            bounds[:-1], bounds[1:], offsets[:-1].split(row_count), strict=True
        )
    ]


def _multiply_block(block: tuple[Tensor, Tensor, Tensor], dense: Tensor) -> Tensor:
    """Return the matrix product of the CSR `block` and `dense`."""
    indices, offsets, values = block
    return F.embedding_bag(indices, dense, offsets, mode="sum", per_sample_weights=values)
