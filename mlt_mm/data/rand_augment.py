"""A faster RandAugment. It makes the same random draws as mmpretrain's, and differs only by rounding."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from mmpretrain.datasets import transforms
from numpy.lib.stride_tricks import sliding_window_view

from .label_values import UINT8_VALUES, compute_histogram
from .memory_layout import is_color_uint8, materialize_flip

_SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
_TRUNCATION_OFFSET = -0.499  # OpenCV rounds, whereas mmcv truncates
# OpenCV's cubic kernel (a = -0.75). Row N has the coefficients of fraction**N for the four taps.
_CUBIC_COEFFICIENTS = np.array(
    [[0, 1, 0, 0], [-0.75, 0, 0.75, 0], [1.5, -2.25, 1.5, -0.75], [-0.75, 1.25, -1.25, 0.75]]
)


class RandAugment(transforms.RandAugment):
    """mmpretrain's RandAugment, with faster versions of its slow operations for uint8 color images."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any] | None:
        if getattr(self, "_cache_enabled", False):  # mmcv's `cache_random_params` shares draws among images
            return super().transform(results)
        for index in [np.random.randint(len(self.policies)) for _ in range(self.num_policies)]:
            policy = self.transforms[index]
            image = results["img"] = materialize_flip(results["img"])
            operation = _OPERATIONS.get(type(policy))
            if (
                operation
                and is_color_uint8(image)
                and getattr(policy, "interpolation", "bicubic") == "bicubic"
            ):
                results["img"] = operation(policy, image)
            elif (results := policy(results)) is None:
                return None
        return results


def _apply_as_table(policy: Any, image: np.ndarray) -> np.ndarray:
    """Apply a `policy` that maps each value on its own, by running it on the 256 possible values."""
    table = policy.transform({"img": UINT8_VALUES})["img"]
    return image if table is UINT8_VALUES else cv2.LUT(image, table)


def _map_channels(policy: Any, image: np.ndarray, create_table: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Apply to each channel of `image` the lookup table that `create_table` derives from that channel."""
    if np.random.rand() > policy.prob:
        return image
    return cv2.merge([cv2.LUT(channel, create_table(channel)) for channel in cv2.split(image)])


def _create_stretch_table(channel: np.ndarray) -> np.ndarray:
    low, high = int(channel.min()), int(channel.max())
    if low == high:
        return UINT8_VALUES
    scale = 255 / (high - low)
    return (np.arange(256) * scale - low * scale).clip(0, 255).astype(np.uint8)


def _create_equalization_table(channel: np.ndarray) -> np.ndarray:
    counts = compute_histogram(channel)
    step = (channel.size - counts[counts > 0][-1]) // 255
    if not step:
        return UINT8_VALUES
    return np.minimum((counts.cumsum() - counts + step // 2) // step, 255).astype(np.uint8)


def _draw_magnitude(policy: Any) -> float | None:
    """Return the signed magnitude of `policy` for one image, or None if the policy is skipped."""
    if np.random.rand() > policy.prob:
        return None
    magnitude = policy.random_magnitude() if policy.magnitude is None else policy.magnitude
    return -magnitude if np.random.rand() < policy.random_negative_prob else magnitude


def _adjust_color(policy: Any, image: np.ndarray) -> np.ndarray:
    if (magnitude := _draw_magnitude(policy)) is None:
        return image
    gray = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    return cv2.addWeighted(image, 1 + magnitude, gray, -magnitude, 0)


def _adjust_contrast(policy: Any, image: np.ndarray) -> np.ndarray:
    if (magnitude := _draw_magnitude(policy)) is None:
        return image
    mean = round(cv2.mean(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))[0])
    return cv2.addWeighted(image, 1 + magnitude, image, 0, _TRUNCATION_OFFSET - magnitude * mean)


def _adjust_sharpness(policy: Any, image: np.ndarray) -> np.ndarray:
    if (magnitude := _draw_magnitude(policy)) is None:
        return image
    smoothed = cv2.filter2D(image, -1, _SMOOTHING_KERNEL)
    return cv2.addWeighted(image, 1 + magnitude, smoothed, -magnitude, _TRUNCATION_OFFSET)


def _shift_lines(policy: Any, image: np.ndarray) -> np.ndarray:
    """Apply a Shear or a Translate. Both move pixels along one axis, so 4 of a warp's 16 taps suffice."""
    if (magnitude := _draw_magnitude(policy)) is None:
        return image
    is_vertical = policy.direction == "vertical"
    image = cv2.transpose(image) if is_vertical else image
    height, width = image.shape[:2]
    distances = np.arange(height) if isinstance(policy, transforms.Shear) else np.array([width])
    image = _shift_rows(image, magnitude * distances, policy.pad_val)
    return cv2.transpose(image) if is_vertical else image


def _shift_rows(image: np.ndarray, shifts: np.ndarray, pad_value: int | tuple[int, ...]) -> np.ndarray:
    """Shift `image` to the right, with bicubic interpolation. `shifts` has one value, or one for each row."""
    height, width = image.shape[:2]
    whole_parts, fractions = np.divmod(-shifts.clip(-width - 2, width + 2), 1)
    weights = (np.vander(fractions, 4, increasing=True) @ _CUBIC_COEFFICIENTS).astype(np.float32)
    margin = int(np.abs(whole_parts).max()) + 2
    color = pad_value if isinstance(pad_value, tuple) else (pad_value,) * 3
    padded = cv2.copyMakeBorder(image, 0, 0, margin, margin, cv2.BORDER_CONSTANT, value=color)
    starts = whole_parts.astype(int) + margin - 1  # the column in `padded` of each row's first tap
    if len(starts) == 1:
        source = padded[:, starts[0] : starts[0] + width + 3]
        return cv2.filter2D(source, -1, weights, anchor=(0, 0))[:, :width].copy()
    windows = sliding_window_view(padded.reshape(height, -1), 3 * (width + 3), axis=1)
    rows = windows[np.arange(height), 3 * starts].astype(np.float32)
    taps = sliding_window_view(rows, 3 * width, axis=1)[:, ::3]  # (H, 4, 3 * W)
    shifted = np.einsum("ht,htw->hw", weights, taps)
    return cv2.addWeighted(shifted, 1, shifted, 0, 0, dtype=cv2.CV_8U).reshape(image.shape)  # saturating cast


_OPERATIONS: dict[type, Callable[[Any, np.ndarray], np.ndarray]] = {
    transforms.AutoContrast: lambda policy, image: _map_channels(policy, image, _create_stretch_table),
    transforms.Equalize: lambda policy, image: _map_channels(policy, image, _create_equalization_table),
    transforms.Brightness: _apply_as_table,
    transforms.Posterize: _apply_as_table,
    transforms.Solarize: _apply_as_table,
    transforms.SolarizeAdd: _apply_as_table,
    transforms.ColorTransform: _adjust_color,
    transforms.Contrast: _adjust_contrast,
    transforms.Sharpness: _adjust_sharpness,
    transforms.Shear: _shift_lines,
    transforms.Translate: _shift_lines,
}
