"""Instance masks that store only a region of the image. A full bitmap of a tiled image can take 100 MB."""

from collections.abc import Sequence
from dataclasses import dataclass

import hotcoco
import numpy as np

from ...metrics.rle import RLE, encode_mask, encode_region, to_json_rle


@dataclass(frozen=True)
class CroppedMask:
    origin: tuple[int, int]  # the (x, y) of the region's top left corner in the image
    rle: RLE

    def decode(self) -> np.ndarray:
        return hotcoco.mask.decode(self.rle).view(bool)

    def decode_region(self, box: Sequence[int]) -> np.ndarray:
        """Return the pixels in `box`, which is in image coordinates and inside the stored region."""
        left, top, right, bottom = np.subtract(box, self.origin * 2)
        return self.decode()[top:bottom, left:right]

    def to_image_rle(self, height: int, width: int) -> RLE:
        """Return the RLE for the whole image, without allocating its bitmap."""
        return to_json_rle(encode_region(self.decode(), self.origin, height, width))


def compute_union(masks: Sequence[CroppedMask], regions: np.ndarray) -> CroppedMask:
    """Return the union of `masks`, each restricted to its box in the (N, 4) integer array `regions`."""
    origin = regions[:, :2].min(0)
    canvas = np.zeros((regions[:, 2:].max(0) - origin)[::-1], bool)
    for mask, region in zip(masks, regions, strict=True):
        left, top, right, bottom = region - np.tile(origin, 2)
        canvas[top:bottom, left:right] |= mask.decode_region(region)
    return CroppedMask((int(origin[0]), int(origin[1])), encode_mask(canvas))
