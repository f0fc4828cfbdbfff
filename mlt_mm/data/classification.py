"""Faster versions of mmpretrain's training transforms, with the same distribution of samples."""

from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmcv import transforms as mmcv_transforms
from mmpretrain.datasets import transforms
from torch.nn import functional as F

from .images import EncodedJpeg
from .memory_layout import PlanarPacking, is_color_uint8


class RandomResizedCrop(transforms.RandomResizedCrop):
    """mmpretrain's RandomResizedCrop, which accepts an `EncodedJpeg` and replaces Pillow's resize."""

    accepts_encoded_jpeg = True  # see DeferredDecodingMixin

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = results["img"]
        top, left, height, width = self.rand_crop_params(image)
        if isinstance(image, EncodedJpeg):
            image = image.decode(min_row_count=top + height)
        image = image[top : top + height, left : left + width]
        if (
            self.backend == "pillow"
            and self.interpolation in ("bilinear", "bicubic")
            and is_color_uint8(image)
        ):
            image = _resize_with_antialiasing(image, self.scale, self.interpolation)
        else:
            image = mmcv.imresize(
                image, tuple(self.scale[::-1]), interpolation=self.interpolation, backend=self.backend
            )
        results.update(img=image, img_shape=image.shape)
        return results


class RandomFlip(mmcv_transforms.RandomFlip):
    """mmcv's RandomFlip, which makes the same draw without the slow `np.random.choice`."""

    def _choose_direction(self) -> str | None:
        shares_draws = getattr(self, "_cache_enabled", False)  # under mmcv's `cache_random_params`
        if isinstance(self.direction, str) and isinstance(self.prob, float) and not shares_draws:
            return self.direction if np.random.random() < self.prob else None
        return super()._choose_direction()


class RandomErasing(transforms.RandomErasing):
    """mmpretrain's RandomErasing, with normal noise from OpenCV's faster generator, which numpy seeds."""

    def _fill_pixels(self, img: np.ndarray, top: int, left: int, h: int, w: int) -> np.ndarray:
        if self.mode == "const" or self.fill_std is None or not h * w:
            return super()._fill_pixels(img, top, left, h, w)
        cv2.setRNGSeed(np.random.randint(2**31 - 1))
        mean = np.subtract(self.fill_color, 0.5)  # OpenCV rounds, whereas mmpretrain truncates
        noise = cv2.randn(np.empty((h, w, 3), np.uint8), mean, np.array(self.fill_std, float))
        img[top : top + h, left : left + w] = noise
        return img


class PackInputs(PlanarPacking, transforms.PackInputs):
    """mmpretrain's PackInputs, with a faster transposition."""


def _resize_with_antialiasing(image: np.ndarray, shape: tuple[int, int], mode: str) -> np.ndarray:
    """Resize `image` with torch's SIMD version of Pillow's filter.

    Both clip to uint8 between the horizontal and the vertical pass. Pillow 13 runs the vertical pass first
    for tall images, so it differs from torch and from Pillow 12 where the bicubic filter overshoots.
    """
    batch = np.ascontiguousarray(image).reshape(1, *image.shape).transpose(0, 3, 1, 2)
    resized = F.interpolate(torch.from_numpy(batch), tuple(shape), mode=mode, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))
