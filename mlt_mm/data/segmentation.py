"""Faster versions of mmseg's training transforms, with identical random draws and identical outputs."""

from typing import Any

import cv2
import numpy as np
from mmseg.datasets import transforms

from .label_values import UINT8_VALUES, compute_histogram
from .memory_layout import PlanarPacking, materialize_flip


class RandomCrop(transforms.RandomCrop):
    """mmseg's RandomCrop, which counts the labels of a crop with a histogram instead of sorting them."""

    def crop_bbox(self, results: dict[str, Any]) -> tuple[int, ...]:
        # mmcv's `cache_randomness` on an override would register the name twice, also for the base class.
        if getattr(self, "_cache_enabled", False):
            return super().crop_bbox(results)
        box = self._sample_crop_box(results["img"])
        for _ in range(10 if self.cat_max_ratio < 1 else 0):
            labels = self.crop(results["gt_seg_map"], box)
            counts = compute_histogram(labels)
            counts = counts[(counts > 0) & (self.ignore_index != np.arange(256))]
            if len(counts) > 1 and counts.max() / counts.sum() < self.cat_max_ratio:
                break
            box = self._sample_crop_box(results["img"])
        return box

    def _sample_crop_box(self, image: np.ndarray) -> tuple[int, ...]:
        height, width = self.crop_size
        top = np.random.randint(max(image.shape[0] - height, 0) + 1)
        left = np.random.randint(max(image.shape[1] - width, 0) + 1)
        return top, top + height, left, left + width


class PhotoMetricDistortion(transforms.PhotoMetricDistortion):
    """mmseg's PhotoMetricDistortion, which changes uint8 images without converting them to float32."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        results["img"] = materialize_flip(results["img"])
        return super().transform(results)

    def convert(self, img: np.ndarray, alpha: float = 1, beta: float = 0) -> np.ndarray:
        if img.dtype != np.uint8:
            return super().convert(img, alpha, beta)
        if alpha == 1:  # mmseg truncates the sum, and OpenCV is slow with a negative operand
            return (cv2.subtract if beta < 0 else cv2.add)(img, np.full(4, abs(np.floor(beta))))
        return cv2.LUT(img, super().convert(UINT8_VALUES, alpha, beta))

    def saturation(self, img: np.ndarray) -> np.ndarray:
        if img.dtype != np.uint8:
            return super().saturation(img)
        if not np.random.randint(2):
            return img
        factor = np.random.uniform(self.saturation_lower, self.saturation_upper)
        return _map_hsv_channel(img, 1, super().convert(UINT8_VALUES, alpha=factor))

    def hue(self, img: np.ndarray) -> np.ndarray:
        if img.dtype != np.uint8:
            return super().hue(img)
        if not np.random.randint(2):
            return img
        shifted_hues = (np.arange(256) + np.random.randint(-self.hue_delta, self.hue_delta)) % 180
        return _map_hsv_channel(img, 0, shifted_hues.astype(np.uint8))


class PackSegInputs(PlanarPacking, transforms.PackSegInputs):
    """mmseg's PackSegInputs, with a faster transposition."""


def _map_hsv_channel(image: np.ndarray, channel_index: int, table: np.ndarray) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    cv2.insertChannel(cv2.LUT(cv2.extractChannel(hsv, channel_index), table), hsv, channel_index)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, dst=hsv)
