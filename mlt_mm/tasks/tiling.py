"""The overlapping tiles that cover a large image."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# Yields the tiles with the given indices, after the test pipeline, in batches for `model.test_step`.
TileLoader = Callable[[Iterable[int]], Iterator[dict[str, Any]]]


@dataclass(frozen=True)
class TileGrid:
    image_shape: tuple[int, int]  # height and width
    tile_shape: tuple[int, int]
    overlap: float  # the minimum fraction of a tile's side that it shares with the next tile

    @cached_property
    def rows(self) -> np.ndarray:
        """The top and bottom of each row of tiles, as (rows, 2)."""
        return _compute_spans(self.image_shape[0], self.tile_shape[0], self.overlap)

    @cached_property
    def columns(self) -> np.ndarray:
        """The left and right of each column of tiles, as (columns, 2)."""
        return _compute_spans(self.image_shape[1], self.tile_shape[1], self.overlap)

    @cached_property
    def boxes(self) -> np.ndarray:
        """The left, top, right and bottom of each tile, as (tiles, 4) in row-major order."""
        return np.array(
            [(left, top, right, bottom) for top, bottom in self.rows for left, right in self.columns]
        )

    def find_tiles(self, box: np.ndarray) -> np.ndarray:
        """Return the indices of the tiles that intersect `box`."""
        rows = np.flatnonzero((self.rows[:, 0] < box[3]) & (self.rows[:, 1] > box[1]))
        columns = np.flatnonzero((self.columns[:, 0] < box[2]) & (self.columns[:, 1] > box[0]))
        return (rows[:, None] * len(self.columns) + columns).ravel()


def _compute_spans(length: int, tile_length: int, overlap: float) -> np.ndarray:
    """Space the tiles evenly, so that the last one ends at `length` and does not nearly repeat another."""
    tile_length = min(tile_length, length)
    max_stride = max(int(tile_length * (1 - overlap)), 1)
    starts = np.linspace(0, length - tile_length, math.ceil((length - tile_length) / max_stride) + 1)
    return np.rint(starts).astype(int)[:, None] + (0, tile_length)
