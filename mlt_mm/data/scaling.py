"""Scaling images of more than 8 bits to the range 0 to 255, which augmentation and normalization expect."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Final, Literal

import numpy as np

from ..utils.errors import UsageError

EIGHT_BIT: Final = "8-bit"
# (low, high) maps to (0, 255). EIGHT_BIT divides 16-bit values by 256, and raises if that erases contrast.
# None, the setting of a checkpoint that stores no range, divides by 256 without that check.
PixelRange = tuple[float, float] | Literal["8-bit"] | None

_FULL_RANGE = (0.0, 65535.0)
RANGE_REMEDY = (
    "Set the values that map to 0 and 255, as in --cfg-options pixel_range=0,4095, or for predict "
    "--pixel-range 0 4095; or convert the image to 8 bits."
)
_MAX_SAMPLED_PIXELS = 1 << 16
_CHUNK_PIXELS = 1 << 20
_TAIL_FRACTION = 0.005  # of an image's values, at each end: hot and dead pixels
_OUTLIER_IMAGE_FRACTION = 0.05
_MAX_WIDENING_BY_OUTLIERS = 8
_MIN_LEVEL_COUNT = 16  # how many of the 256 gray levels must remain after scaling


@dataclass(frozen=True)
class ValueSummary:
    """Statistics of an image's values, without no-data values."""

    minimum: float
    median: float
    maximum: float
    central_range: tuple[float, float]  # without _TAIL_FRACTION of the values at each end
    is_float: bool
    is_widened_uint8: bool

    def count_levels(self, pixel_range: tuple[float, float]) -> float:
        """Return how many of the 256 levels `central_range` spans after scaling and clipping."""
        low, high = np.clip(self.central_range, *pixel_range)
        return float(high - low) * 255 / (pixel_range[1] - pixel_range[0])


def parse_pixel_range(value: Any) -> PixelRange:
    """Validate `value` as a `pixel_range`, and convert its bounds to floats."""
    if value is None or (isinstance(value, str) and value == EIGHT_BIT):
        return None if value is None else EIGHT_BIT
    match value:
        case [Real() as low, Real() as high] if 0 < float(high) - float(low) < math.inf:
            return float(low), float(high)
    raise UsageError(f"pixel_range must be two numbers (low, high) with low < high; got {value!r}.")


def scale_to_uint8(pixels: np.ndarray, pixel_range: PixelRange, source: str) -> np.ndarray:
    """Return uint8 `pixels` unchanged, and others scaled and clipped. NaN becomes 0."""
    if pixels.dtype == np.uint8:
        return pixels
    if not isinstance(pixel_range, tuple):
        return _divide_by_256(pixels, source, checks_contrast=pixel_range == EIGHT_BIT)
    low, high = pixel_range
    scaled = np.empty(pixels.shape, np.uint8)
    row_count = max(_CHUNK_PIXELS // pixels[0].size, 1)
    for top in range(0, len(pixels), row_count):
        rows = np.fmin(np.fmax(pixels[top : top + row_count].astype(np.float64), low), high)
        scaled[top : top + row_count] = np.rint((rows - low) * (255 / (high - low)))
    return scaled


def check_contrast(pixels: np.ndarray, pixel_range: PixelRange, min_level_count: int, source: str) -> None:
    """Raise if a (low, high) `pixel_range` erases the contrast of `pixels`."""
    if isinstance(pixel_range, tuple) and (
        message := describe_contrast_loss(summarize_values(pixels), pixel_range, min_level_count, source)
    ):
        raise UsageError(f"{message} {RANGE_REMEDY}")


def summarize_values(pixels: np.ndarray) -> ValueSummary | None:
    """Return the statistics of `pixels`, or None if they are 8-bit, or mostly no-data or saturated."""
    if pixels.dtype == np.uint8:
        return None
    values = _sample_values(pixels)
    if values.size * 2 < min(pixels.size, _MAX_SAMPLED_PIXELS // 4):
        return None
    return ValueSummary(
        minimum=values.min(),
        median=float(np.median(values)),
        maximum=values.max(),
        central_range=_compute_central_range(values),
        is_float=pixels.dtype.kind == "f",
        is_widened_uint8=_is_widened_uint8(values),
    )


def describe_contrast_loss(
    summary: ValueSummary | None, pixel_range: tuple[float, float], min_level_count: int, source: str
) -> str | None:
    """Return a message if scaling by `pixel_range` erases the image's contrast, else None."""
    if summary is None or summary.minimum == summary.maximum:
        return None
    low, high = pixel_range
    margin = (high - low) / 2
    is_normalized = summary.is_float and high - low >= 255 and -1 <= summary.minimum <= summary.maximum <= 1
    is_clipped = summary.maximum <= low or summary.minimum >= high
    is_exempt_from_level_count = summary.central_range[0] == summary.central_range[1] or (
        summary.is_widened_uint8 and pixel_range == _FULL_RANGE
    )
    is_flattened = not is_exempt_from_level_count and summary.count_levels(pixel_range) < min_level_count
    if is_normalized or is_clipped or is_flattened or not low - margin <= summary.median <= high + margin:
        return (
            f"{source} has values from {summary.minimum:g} to {summary.maximum:g}, and the model's "
            f"pixel_range is ({low:g}, {high:g}), so scaling would erase its contrast."
        )
    return None


def derive_min_level_count(training_level_counts: list[float]) -> int:
    """Return a threshold that images like the training images pass, however low their contrast is."""
    if not training_level_counts:
        return 0
    return int(
        min(
            np.quantile(training_level_counts, _OUTLIER_IMAGE_FRACTION, method="higher") / 2, _MIN_LEVEL_COUNT
        )
    )


def measure_pixel_range(images: Iterable[np.ndarray]) -> tuple[float, float] | None:
    """Return one range for all `images`, so that brightness stays comparable between them.

    It spans their minimum to their maximum, except that outliers widen the central range by at most half
    on each side. The result is None if no image has a finite value.
    """
    extremes, central_ranges, is_uint16 = [], [], True
    for pixels in images:
        is_uint16 &= pixels.dtype == np.uint16
        if (values := pixels[np.isfinite(pixels)]).size:
            extremes += [float(values.min()), float(values.max())]
        if (values := _sample_values(pixels)).size:
            central_ranges.append(_compute_central_range(values))
    if not extremes:
        return None
    low, high = min(extremes), max(extremes)
    central_low, central_high = (
        _merge_central_ranges(np.array(central_ranges)) if central_ranges else (low, high)
    )
    if margin := (central_high - central_low) / 2:
        low, high = max(low, central_low - margin), min(high, central_high + margin)
    if is_uint16 and high - low > _FULL_RANGE[1] / 2:
        return _FULL_RANGE  # consistent with 8-bit copies of the same images
    return (low, high) if low < high else (low, low + max(abs(low), 1))


def _merge_central_ranges(central_ranges: np.ndarray) -> tuple[float, float]:
    """Return the union of the (low, high) rows, without a few images that would flatten all the others."""
    low, high = central_ranges.min(), central_ranges.max()
    common_low = np.quantile(central_ranges[:, 0], _OUTLIER_IMAGE_FRACTION, method="lower")
    common_high = np.quantile(central_ranges[:, 1], 1 - _OUTLIER_IMAGE_FRACTION, method="higher")
    if 0 < (common_high - common_low) * _MAX_WIDENING_BY_OUTLIERS < high - low:
        low, high = common_low, common_high
    return float(low), float(high)


def _compute_central_range(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], method="nearest")
    return low, high


def _sample_values(pixels: np.ndarray) -> np.ndarray:
    """Return a regular sample as float64, without NaN, infinities and the usual no-data values."""
    stride = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / _MAX_SAMPLED_PIXELS))
    values = pixels[::stride, ::stride].astype(np.float64).ravel()
    limits: Any = np.finfo(pixels.dtype) if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype)
    no_data_values = [0, -9999, -32767, -32768, float(limits.min), float(limits.max)]
    return values[(np.abs(values) < 1e30) & ~np.isin(values, no_data_values)]


def _is_widened_uint8(values: np.ndarray) -> bool:
    return not (values % 257).any() or not (values % 256).any()


def _divide_by_256(pixels: np.ndarray, source: str, *, checks_contrast: bool) -> np.ndarray:
    if (pixels.dtype.kind, pixels.itemsize) != ("u", 2):
        raise UsageError(
            f"{source} is {pixels.dtype} of shape {pixels.shape}, and the model has no pixel_range. "
            f"{RANGE_REMEDY}"
        )
    if checks_contrast and (values := _sample_values(pixels)).size:
        low, high = _compute_central_range(values)
        if not _is_widened_uint8(values) and (high < 1 << 14 or high - low < _MIN_LEVEL_COUNT * 256):
            raise UsageError(
                f"{source} is a 16-bit image with values from {low:g} to {high:g}, and the model is for "
                f"8-bit images, so dividing by 256 would erase its contrast. {RANGE_REMEDY}"
            )
    return (pixels >> 8).astype(np.uint8)
