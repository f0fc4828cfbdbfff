"""Decoding mask files that store class indices, two classes as 0 and 255, or one color per class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..utils.errors import UsageError, format_count
from .files import read_bytes
from .images import apply_exif_orientation, open_image, read_exif_orientation
from .importers.png import decode_plain_png
from .label_values import DEFAULT_IGNORE_INDEX, compute_histogram
from .validation.problems import format_list

ColorTable = Sequence[Sequence[int]]  # rows of red, green, blue and label

ENCODING_KEY = "mask_encoding"  # in a template's metadata
INDEX, BINARY, COLOR = "index", "binary", "color"
ZERO_AND_ONE = "zero_and_one"  # indices of two classes, which do not show whether 255 is the ignore index

_MAX_NOISE = 31  # the distance from 0 and 255 that JPEG compression may cause in a uniform region
_SMALL_INDEX_COUNT = 8
_WHITE = 0xFFFFFF
_NEIGHBORHOOD = np.ones((3, 3), np.uint8)


class MaskFile(NamedTuple):
    path: str
    pixels: np.ndarray  # (H, W, channels), after the EXIF orientation
    palette: np.ndarray | None  # (256, 3), if `pixels` are its indices
    is_jpeg: bool

    @property
    def has_color_channels(self) -> bool:
        """Whether the red, green and blue channels exist and differ."""
        return self.pixels.shape[2] > 2 and bool((self.pixels[..., :1] != self.pixels[..., 1:3]).any())

    @property
    def is_black_and_white(self) -> bool:
        """Whether it is a 1-bit image, or a palette image that uses no other color."""
        if self.palette is None:
            return self.pixels.dtype == bool
        codes = _pack_colors(self.palette)
        used_codes = sorted(codes[compute_histogram(self.pixels[..., 0]).nonzero()[0]].tolist())
        # Indices that were saved without a palette are all black.
        return _WHITE in codes and used_codes in ([0], [_WHITE], [0, _WHITE])


def read_mask(
    path: str,
    backend_args: dict[str, Any] | None = None,
    *,
    is_binary: bool = False,
    colors: ColorTable | None = None,
) -> np.ndarray:
    """Return the mask at `path` as (H, W) uint8: its values, or labels with `is_binary` or `colors`."""
    mask = open_mask(path, backend_args)
    if colors:
        return decode_colors(mask, colors)
    return decode_binary(mask) if is_binary else decode_indices(mask)


def open_mask(path: str, backend_args: dict[str, Any] | None = None) -> MaskFile:
    content = read_bytes(path, backend_args)
    with open_image(content, path) as image:
        pixels = decode_plain_png(content, "mono")
        pixels = np.atleast_3d(np.array(image)) if pixels is None else pixels
        palette = None
        if image.mode == "P":
            palette = np.frombuffer(bytes(image.getpalette() or ()).ljust(768, b"\0"), np.uint8).reshape(
                256, 3
            )
        pixels = apply_exif_orientation(pixels, read_exif_orientation(image, content))
        mask = MaskFile(path, np.atleast_3d(pixels), palette, image.format == "JPEG")
    if mask.pixels.shape[2] in (2, 4):
        is_constant = (mask.pixels == mask.pixels[0, 0]).all((0, 1))
        if is_constant[:-1].all() and not is_constant[-1]:
            raise UsageError(
                f"{path} has a single color, and only its alpha channel varies. Alpha is not read as a "
                "label, so save that channel as a grayscale image."
            )
    return mask


def decode_indices(mask: MaskFile) -> np.ndarray:
    """Return the grayscale values or the palette indices of `mask`."""
    _check_is_lossless(mask)
    if mask.has_color_channels:
        raise UsageError(
            f"{mask.path} is a color mask. Give the template a label map with each class's color, as "
            "labelmap.txt or --classes FILE, or save one class index per pixel. See docs/custom-data.md."
        )
    values = mask.pixels[..., 0]
    indices = values.astype(np.uint8, copy=False)
    if values.dtype != np.uint8 and (indices != values).any():
        raise UsageError(
            f"{mask.path} contains values from {values.min()} to {values.max()}, but labels must be integers "
            "from 0 to 255. Renumber the classes."
        )
    return indices


def decode_binary(mask: MaskFile) -> np.ndarray:
    """Return 1 where `mask` is at least 128. Accept antialiasing and JPEG noise, but no third class."""
    if mask.is_black_and_white:  # PNG and GIF optimizers reorder the palette of each file
        indices = decode_indices(mask)
        return indices if mask.palette is None else (mask.palette[:, 0] // 255)[indices]
    values = mask.pixels.mean(2).astype(np.uint8) if mask.is_jpeg else decode_indices(mask)
    used_values = compute_histogram(values).nonzero()[0]
    invalid_values = used_values[(used_values > 0) & (used_values < _SMALL_INDEX_COUNT)]
    # Noise has many distinct values, and a JPEG's surrounds a bright region.
    if len(used_values) > _SMALL_INDEX_COUNT or (mask.is_jpeg and used_values[-1] >= _SMALL_INDEX_COUNT):
        invalid_values = invalid_values[:0]
    if not invalid_values.size and len(set(used_values.tolist()) - {0, 255}):
        # An edge is a gradient, whereas a class is a uniform region.
        is_uniform = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, _NEIGHBORHOOD) == 0
        invalid_values = np.unique(values[is_uniform & (values > _MAX_NOISE) & (values < 255 - _MAX_NOISE)])
    if invalid_values.size:
        raise UsageError(
            f"{mask.path} contains {format_list(invalid_values.tolist())}, but the masks are read as 0 and "
            "255 for two classes. Save it with those values. If 255 is the ignore index, train with "
            "--ignore-index 255."
        )
    return (values >= 128).astype(np.uint8)


def check_zero_and_one(values: np.ndarray, path: str) -> None:
    """Reject a 0/255 mask among 0/1 masks, because its second class would be read as the ignore index."""
    if values.max() == DEFAULT_IGNORE_INDEX and not (values == 1).any():
        raise UsageError(
            f"{path} has the value 255 and never 1, but other masks have 0 and 1. If 255 is the second "
            "class, save it as 1. If it is ignored, pass --ignore-index 255."
        )


def decode_colors(mask: MaskFile, colors: ColorTable) -> np.ndarray:
    """Return the label of each pixel's color. A color that is not in `colors` is an error."""
    _check_is_lossless(mask)
    table = np.array(sorted(map(tuple, colors)), np.int32)
    known_codes = _pack_colors(table)
    if mask.pixels.shape[2] > 2:
        codes = _pack_colors(mask.pixels)
    else:
        levels = np.array([0, 255]) if mask.pixels.dtype == bool else np.arange(256)
        palette = levels[:, None].repeat(3, 1) if mask.palette is None else mask.palette
        codes = _pack_colors(palette)[decode_indices(mask)]
    rows = np.searchsorted(known_codes[:-1], codes)
    if (unknown_codes := codes[known_codes[rows] != codes]).size:
        unknown_colors = (tuple(int(code).to_bytes(3, "big")) for code in np.unique(unknown_codes)[:5])
        raise UsageError(
            f"{mask.path} has {format_count(unknown_codes.size, 'pixel')} whose color is not that of exactly "
            f"one class, such as {format_list(unknown_colors)}. Correct the label map, or export the masks "
            "without antialiasing."
        )
    return table[:, 3].astype(np.uint8)[rows]


def _pack_colors(colors: np.ndarray) -> np.ndarray:
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _check_is_lossless(mask: MaskFile) -> None:
    if mask.is_jpeg:
        raise UsageError(f"{mask.path} is a JPEG, whose compression changes labels. Export the masks as PNG.")
