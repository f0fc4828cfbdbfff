"""The values in segmentation masks: the ignore index, histograms, and conversion from a model's labels."""

import cv2
import numpy as np

DEFAULT_IGNORE_INDEX = 255
MASK_VALUES_KEY = "mask_values"  # metainfo key: each label's value, if `to_mask_values` does not give it
UINT8_VALUES = np.arange(256, dtype=np.uint8)  # the identity lookup table


def compute_histogram(mask: np.ndarray) -> np.ndarray:
    """Return the pixel count of each of the 256 values in a uint8 `mask`."""
    return cv2.calcHist([mask], [0], None, [256], [0, 256]).ravel().astype(np.int64)


def to_mask_values(labels: np.ndarray, ignore_index: int = DEFAULT_IGNORE_INDEX) -> np.ndarray:
    """Convert `labels` to the dataset's mask values, which skip `ignore_index` (0 for reduce_zero_label)."""
    values = labels + (labels >= ignore_index) if ignore_index != DEFAULT_IGNORE_INDEX else labels
    return values.astype(np.uint8 if values.max(initial=0) <= 255 else np.uint16)
