"""A resize that is followed by a crop, computed only for the pixels inside the crop."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import cv2
import mmcv
import numpy as np
from mmcv.transforms import RandomResize
from mmseg.datasets import transforms

from .segmentation import RandomCrop

_MAX_WARP_SIZE = 2**15 - 2  # OpenCV 4 stores the source coordinates of a warp as int16


@dataclass(frozen=True)
class ResizedImage:
    """`source`, resized bilinearly to `shape`. It supports what RandomCrop needs: `shape` and slicing."""

    source: np.ndarray
    shape: tuple[int, ...]

    def __getitem__(self, index: tuple[slice, slice, Any]) -> np.ndarray:
        rows, columns = range(self.shape[0])[index[0]], range(self.shape[1])[index[1]]
        size = len(columns), len(rows)
        if size[::-1] == self.shape[:2]:
            return mmcv.imresize(self.source, size)
        y_step, x_step = np.divide(self.source.shape[:2], self.shape[:2])
        # From a pixel center of the crop to the source, as in cv2.resize.
        matrix = np.array(
            [
                [x_step, 0, (columns.start + 0.5) * x_step - 0.5],
                [0, y_step, (rows.start + 0.5) * y_step - 0.5],
            ]
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(self.source, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


class DeferredResize(transforms.Resize):
    """mmseg's Resize with `keep_ratio=True`, which returns a uint8 image as a `ResizedImage`."""

    def _resize_img(self, results: dict[str, Any]) -> None:
        image = results["img"]
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or max(image.shape) > _MAX_WARP_SIZE:
            super()._resize_img(results)
            return
        width, height = mmcv.rescale_size(image.shape[1::-1], results["scale"])
        results.update(
            img=ResizedImage(image, (height, width, 3)),
            img_shape=(height, width),
            scale_factor=(width / image.shape[1], height / image.shape[0]),
            keep_ratio=True,
        )


class DeferredResizeMixin:
    """A dataset mixin that defers each bilinear RandomResize that our RandomCrop directly follows.

    It is for recipes whose crop is a small part of the image. The template's crop is most of the image, so
    its pipeline stays exact. A config cannot name DeferredResize, because a step that a user inserts before
    the crop needs an array.
    """

    pipeline: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for step, next_step in pairwise(self.pipeline.transforms):
            if type(step) is RandomResize and type(next_step) is RandomCrop and _is_deferrable(step.resize):
                step.resize = DeferredResize(
                    scale=0, keep_ratio=True, clip_object_border=step.resize.clip_object_border
                )


def _is_deferrable(resize: Any) -> bool:
    return (
        type(resize) is transforms.Resize
        and resize.keep_ratio
        and (resize.backend, resize.interpolation) == ("cv2", "bilinear")
    )
