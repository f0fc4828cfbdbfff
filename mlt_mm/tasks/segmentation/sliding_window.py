"""The window positions of mmseg's sliding-window inference."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def list_window_starts(length: int, window_size: int, stride: int) -> list[int]:
    """Return the start of each window along an axis of `length` pixels."""
    return [*range(0, length - window_size, stride), max(length - window_size, 0)]


def find_central_window(
    point: np.ndarray, input_size: Sequence[int], test_cfg: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end of the window whose center is closest to `point`, all as (x, y)."""
    crop_size, starts = np.minimum(test_cfg["crop_size"][::-1], input_size), []
    axes = zip(point, input_size, crop_size, test_cfg["stride"][::-1], strict=True)
    for coordinate, length, window_size, stride in axes:
        candidates = np.array(list_window_starts(length, window_size, stride))
        starts.append(candidates[np.abs(candidates + window_size / 2 - coordinate).argmin()])
    return np.array(starts), starts + crop_size
