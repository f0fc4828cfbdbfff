"""Resizes images with extreme aspect ratios, which the toolboxes would make huge or zero-sized."""

from copy import copy
from typing import Any

import mmcv
import numpy as np

from ..utils.errors import UsageError
from .geometry import CoordinateMap

_MAX_RESIZED_PIXELS = 8_000_000
_FILTER_RADIUS = 4  # in pixels; Lanczos has the widest
_MAX_WINDOW_MARGIN = 8192  # in resized pixels


def apply_transform(
    transform: Any, next_transform: Any, results: dict[str, Any], coordinate_map: CoordinateMap, source: str
) -> tuple[dict[str, Any], CoordinateMap]:
    """Apply `transform` to `results`, and return the new results and the updated `coordinate_map`."""
    shape, name = results["img"].shape, type(transform).__name__
    if name == "ResizeEdge" and transform.edge == "short":
        length = int(transform.scale * max(shape[:2]) / min(shape[:2]))
        if transform.scale > min(shape[:2]) and length * transform.scale > _MAX_RESIZED_PIXELS:
            if type(next_transform).__name__ != "CenterCrop":
                raise UsageError(
                    f"{source} is {shape[1]}×{shape[0]}, which the test pipeline would enlarge to a side of "
                    f"{length:,} pixels. Cut it into tiles, or add a CenterCrop after ResizeEdge."
                )
            return _resize_center(transform, length, next_transform.crop_size, results, coordinate_map)
    if name == "Resize" and transform.keep_ratio and transform.scale:
        size = mmcv.rescale_size(shape[1::-1], tuple(transform.scale))
        if min(size) == 0:
            transform = copy(transform)
            transform.keep_ratio, transform.scale = False, tuple(max(side, 1) for side in size)
    results = transform(results)
    return results, coordinate_map.apply_transform(
        transform, shape, results["img"].shape
    ) if "img" in results else coordinate_map


def _resize_center(
    resize: Any,
    length: int,
    crop_size: tuple[int, int],
    results: dict[str, Any],
    coordinate_map: CoordinateMap,
) -> tuple[dict[str, Any], CoordinateMap]:
    """Enlarge only the part of the long side that CenterCrop keeps. `length` is its resized length."""
    image = results["img"]
    long_axis = int(image.shape[1] > image.shape[0])
    xy_index, source_length = 1 - long_axis, image.shape[long_axis]
    factor, crop_length = length / source_length, min(crop_size[xy_index], length)
    crop_start = round((length - crop_length) / 2)

    # Of the source pixel edges around the crop, take those closest to edges of the resized pixels. The
    # window is then sampled at the same positions as the whole image, to a small fraction of a pixel.
    distances = _FILTER_RADIUS + np.arange(max(int(_MAX_WINDOW_MARGIN / factor), 1))
    starts = (int(crop_start / factor) - distances).clip(min=0)
    ends = (int((crop_start + crop_length) / factor) + 1 + distances).clip(max=source_length)
    start, end = (
        int(edges[np.abs(edges * factor - np.rint(edges * factor)).argmin()]) for edges in (starts, ends)
    )

    size, offset = [resize.scale, resize.scale], np.zeros(2)
    size[xy_index] = round(end * factor) - round(start * factor)
    window = image.take(range(start, end), long_axis)
    resized = mmcv.imresize(window, tuple(size), interpolation=resize.interpolation, backend=resize.backend)
    crop_offset = crop_start - round(start * factor)
    cropped = resized.take(range(crop_offset, crop_offset + crop_length), long_axis)

    scale = np.full(2, resize.scale / image.shape[1 - long_axis])
    scale[xy_index], offset[xy_index] = factor, crop_start
    results.update(img=cropped, img_shape=cropped.shape[:2], scale_factor=tuple(scale))
    return results, CoordinateMap(coordinate_map.scale * scale, coordinate_map.offset * scale).apply_crop(
        offset
    )
