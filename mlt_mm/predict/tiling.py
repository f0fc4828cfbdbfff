"""The settings of tiled prediction, and the tiles of one image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..data.images import MAX_PIXELS
from ..tasks.prediction import Prediction
from ..tasks.tiling import TileGrid
from ..utils.choices import DEFAULT_OVERLAP
from ..utils.errors import UsageError

MAX_OVERLAP = 0.75  # each pixel is then predicted 16 times
MIN_TILE_SIDE = 32  # the stride of the backbone

TileSize = int | Sequence[int]  # one side, or the width and the height


@dataclass(frozen=True)
class TileSettings:
    shape: tuple[int, int]  # height and width
    overlap: float

    def create_grid(self, image_shape: tuple[int, int]) -> TileGrid | None:
        """Return the tiles of an image, or None if it fits in one tile, in either orientation."""
        if exceeds_size(image_shape, self.shape):
            return TileGrid(image_shape, self.shape, self.overlap)
        return None


def resolve_tile_settings(
    prediction_type: type[Prediction],
    training_size: tuple[int, int] | None,
    tile_size: TileSize | None,
    tile_overlap: float | None,
    checkpoint: str,
) -> TileSettings:
    if not prediction_type.supports_tiles:
        raise UsageError(
            f"{checkpoint} is a {prediction_type.task} model, which has one result for the whole image. "
            "--tile, --tile-size and --tile-overlap are for detectors and segmentors. Omit them."
        )
    overlap = DEFAULT_OVERLAP if tile_overlap is None else tile_overlap
    if not 0 <= overlap <= MAX_OVERLAP:
        raise UsageError(f"--tile-overlap is a fraction of the tile, from 0 to {MAX_OVERLAP}; got {overlap}.")
    if tile_size is None:
        if training_size is None:
            raise UsageError(
                f"{checkpoint} does not record the size of its training images. Pass it as --tile-size."
            )
        return TileSettings(training_size, overlap)
    sides = np.ravel(tile_size)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < MIN_TILE_SIDE:
        raise UsageError(
            f"--tile-size is one side, or a width and a height, as integers of at least {MIN_TILE_SIDE} "
            f"pixels; got {tile_size}."
        )
    height, width = int(sides[-1]), int(sides[0])
    if height * width > MAX_PIXELS:
        raise UsageError(f"--tile-size must have at most {MAX_PIXELS:,} pixels; got {width}×{height}.")
    return TileSettings((height, width), overlap)


def exceeds_size(shape: Sequence[int], size: Sequence[int], factor: int = 1) -> bool:
    """Return whether the short or the long side of `shape` is over `factor` times that of `size`."""
    return min(shape) > factor * min(size) or max(shape) > factor * max(size)


def crop_tile(pixels: np.ndarray, box: np.ndarray, tile_shape: tuple[int, int]) -> np.ndarray:
    """Return a copy of `box`, padded to `tile_shape` so that the test pipeline scales all tiles equally."""
    left, top, right, bottom = box
    crop = pixels[top:bottom, left:right]
    if crop.shape[:2] == tile_shape:
        return crop.copy()
    tile = np.full((*tile_shape, *crop.shape[2:]), crop.mean((0, 1)), crop.dtype)
    tile[: bottom - top, : right - left] = crop
    return tile
