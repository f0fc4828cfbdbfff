"""Copies of (H, W, C) uint8 images with OpenCV, which is many times as fast as numpy's strided copy."""

from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform


def materialize_flip(image: np.ndarray) -> np.ndarray:
    """Return `image`, or its contiguous copy if it is the reversed view that a horizontal flip returns."""
    return cv2.flip(image[:, ::-1], 1) if is_color_uint8(image) and image.strides[1] < 0 else image


class PlanarPacking(BaseTransform):
    """A mixin for the toolboxes' packing transforms, whose transposition to (C, H, W) then copies nothing."""

    def transform(self, results: dict[str, Any]) -> Any:
        if "img" in results and is_color_uint8(image := results["img"]):
            planes = np.empty((3, *image.shape[:2]), np.uint8)
            cv2.split(materialize_flip(image), list(planes))
            results = {**results, "img": planes.transpose(1, 2, 0)}
        return super().transform(results)


def is_color_uint8(image: Any) -> bool:
    return isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)
