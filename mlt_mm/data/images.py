"""Image loading that aligns each image with its labels, and names the file and the cause if it fails."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from typing import IO, Any

import cv2
import numpy as np
from mmcv import transforms
from PIL import Image

from ..utils.choices import EXIF_CHOICES
from ..utils.errors import UsageError
from .files import read_bytes
from .importers.jpeg import decode_plain_jpeg, read_baseline_header
from .importers.png import decode_plain_png, has_exif
from .importers.tiff import decode_tiff, get_bit_depth, get_tiff_shape, read_tiff_tags
from .readers import FileReader
from .scaling import PixelRange, check_contrast, parse_pixel_range, scale_to_uint8

MAX_PIXELS = 100_000_000
DEFER_DECODING_KEY = "defer_decoding"  # sample key: the loader may return an `EncodedJpeg`
_EXIF_ORIENTATION_TAG = 0x0112
_PNM_MAX_VALUE = re.compile(rb"P[2356](?:(?:\s|#.*\n)+(\d+)){3}")  # after the width and the height


@dataclass
class EncodedJpeg:
    """An upright JPEG file in place of the array that it decodes to."""

    content: bytes
    path: str
    shape: tuple[int, int, int]

    def decode(self, min_row_count: int) -> np.ndarray:
        """Return the BGR image. Only `min_row_count` rows from the top are sure to be present and valid."""
        image = decode_plain_jpeg(self.content, min_row_count)
        return _decode_to_uint8(self.content, self.path)[0] if image is None else image


class LoadImageFromFile(transforms.LoadImageFromFile, FileReader):
    """mmcv's LoadImageFromFile, which also validates the file.

    Args:
        exif: 'apply' if labels were drawn after the EXIF rotation, and 'ignore' if before it. Required only
            if the label size matches both.
        pixel_range: The values that map to 0 and 255 in images of more than 8 bits.
    """

    def __init__(
        self, *args: Any, exif: str | None = None, pixel_range: PixelRange = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if exif not in (None, *EXIF_CHOICES):
            raise UsageError(f"exif must be 'apply' or 'ignore'; got {exif!r}")
        self.exif, self.pixel_range = exif, parse_pixel_range(pixel_range)
        # Prediction sets this, to reject each image that loses its contrast. A dataset is checked as a whole
        # before its job starts, so that a single outlier cannot stop the job.
        self.min_level_count: int | None = None

    @property
    def converts_to_uint8(self) -> bool:
        """Whether the output is uint8. False for the settings with which mmcv returns the raw values."""
        return self.color_type != "unchanged" and self.imdecode_backend != "tifffile"

    def transform(self, results: dict[str, Any]) -> dict[str, Any] | None:
        try:
            return self._load_image(results)
        except UsageError:
            if self.ignore_empty:
                return None
            raise

    def scale_pixels(self, pixels: np.ndarray, source: str) -> np.ndarray:
        """Return `pixels` as uint8. Lost contrast is an error if `min_level_count` is set, else a warning."""
        try:
            check_contrast(pixels, self.pixel_range, self.min_level_count or 0, source)
        except UsageError as error:
            if self.min_level_count is not None:
                raise
            warnings.warn(str(error), stacklevel=1)
        return scale_to_uint8(pixels, self.pixel_range, source)

    def _load_image(self, results: dict[str, Any]) -> dict[str, Any] | None:
        path = str(results["img_path"])
        may_defer = results.pop(DEFER_DECODING_KEY, False) and not self.to_float32
        has_default_options = (self.color_type, self.imdecode_backend) == ("color", "cv2")
        has_default_options &= not (self.ignore_empty or self.file_client_args)
        may_scale = self.pixel_range is not None and self.converts_to_uint8 and not self.file_client_args
        content = read_bytes(path, self.backend_args) if has_default_options or may_scale else b""
        image: Any
        if may_scale and (pixels := decode_high_bit_depth(content, path)) is not None:
            image = convert_to_bgr(self.scale_pixels(pixels, path))
            if self.color_type.startswith("grayscale"):
                image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
            orientation = 1 if "ignore_orientation" in self.color_type else _read_orientation(content, path)
        elif has_default_options and may_defer and (jpeg := _open_upright_jpeg(content, path)):
            image, orientation = jpeg, 1
        elif has_default_options:
            image, orientation = _decode_to_uint8(content, path)
        else:
            with wrap_decoding_errors(path):
                return super().transform(results)
        if orientation != 1 and self._should_apply_orientation(results, image.shape[:2], orientation):
            image = apply_exif_orientation(image, orientation)
        if results.get("annotated_shape", image.shape[:2]) != image.shape[:2]:
            raise UsageError(
                f"{path} is {format_size(image.shape)}, but the annotation file says "
                f"{format_size(results['annotated_shape'])}. Export the annotations and images together."
            )
        image = image.astype(np.float32) if self.to_float32 else image
        results.update(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])
        return results

    def _should_apply_orientation(
        self, results: dict[str, Any], shape: tuple[int, ...], orientation: int
    ) -> bool:
        """Return whether the labels in `results` were drawn after applying `orientation` to the image."""
        label_shape = results.get("annotated_shape")
        if label_shape is None and (mask_path := results.get("seg_map_path")):
            content = read_bytes(mask_path, self.backend_args)
            with open_image(content, mask_path) as mask:
                # A mask with its own EXIF orientation is rotated too.
                label_shape = mask.size[::-1] if read_exif_orientation(mask, content) == 1 else None
        if label_shape is None:
            return True
        if orientation > 4 and shape[0] != shape[1]:
            return label_shape != shape
        if self.exif is None:
            raise UsageError(
                f"{results['img_path']} has EXIF orientation {orientation}, and the size of its labels "
                "matches both the rotated and the stored image. Pass --exif apply if they were drawn on the "
                "rotated image, as viewers show it, or --exif ignore if they were drawn on the stored pixels."
            )
        return self.exif == "apply"


def has_high_bit_depth(file: IO[bytes]) -> bool:
    """Return whether `file` has the header of a PNG, TIFF, PGM or PPM with more than 8 bits per sample."""
    header = file.read(1024)
    if header.startswith(b"\x89PNG"):
        return header[24:25] == b"\x10"
    if match := _PNM_MAX_VALUE.match(header):
        return int(match[1]) > 255
    return get_bit_depth(read_tiff_tags(file) or {}) > 8


def decode_high_bit_depth(content: bytes, path: str) -> np.ndarray | None:
    """Return the stored values as (H, W), or as (H, W, 3) in BGR order. Return None for an 8-bit image."""
    with wrap_decoding_errors(path):
        if not has_high_bit_depth(BytesIO(content)):
            return None
        if tags := read_tiff_tags(BytesIO(content)):
            _check_pixel_count(get_tiff_shape(tags), path)
            return decode_tiff(content)
    with open_image(content, path):
        return _decode_with_opencv(content, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)


def convert_to_bgr(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` with three channels, by repeating a single channel."""
    pixels = np.atleast_3d(pixels)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


def read_image_shape(path: str) -> tuple[int, int]:
    """Return the height and width after the EXIF orientation, from the header."""
    content = read_bytes(path)
    with wrap_decoding_errors(path):
        if tags := read_tiff_tags(BytesIO(content)):
            return get_tiff_shape(tags)
    with open_image(content, path) as image:
        return image.size if read_exif_orientation(image, content) > 4 else image.size[::-1]


@contextmanager
def open_image(content: bytes, path: str) -> Iterator[Image.Image]:
    """Open `content` without decoding its pixels, and check MAX_PIXELS. Errors name `path`."""
    with wrap_decoding_errors(path):
        try:
            image = Image.open(BytesIO(content))
        except Image.DecompressionBombError as error:
            raise _create_size_error(path) from error
        _check_pixel_count(image.size, path)
        yield image


@contextmanager
def wrap_decoding_errors(path: str) -> Iterator[None]:
    """Convert any exception in the block to a UsageError that names `path`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # decoders raise many exception types
        cause = "no known image format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UsageError(
            f"{path} cannot be decoded ({cause}). Copy it again, save it as JPEG or PNG, or remove it."
        ) from error


def read_exif_orientation(image: Image.Image, content: bytes) -> int:
    """Return the EXIF orientation of `image`, from 1 to 8. `content` is the file that it was opened from."""
    # Pillow decodes a PNG to look for EXIF. A TIFF's orientation is applied by its decoders.
    if image.format == "PNG" and has_exif(content):
        image.load()
    return _parse_orientation(image.info.get("exif", b""))


def _parse_orientation(exif_data: bytes) -> int:
    if not exif_data:
        return 1
    exif = Image.Exif()
    with suppress(Exception):  # image viewers also ignore invalid EXIF data
        exif.load(exif_data)
        if exif.get(_EXIF_ORIENTATION_TAG) in range(2, 9):
            return int(exif[_EXIF_ORIENTATION_TAG])
    return 1


def apply_exif_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip `pixels` as the EXIF `orientation` specifies."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return np.ascontiguousarray(np.flip(pixels, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]))


def format_size(shape: tuple[int, ...]) -> str:
    """Format an array `shape` as WIDTH×HEIGHT."""
    return f"{shape[1]}×{shape[0]}"


def _check_pixel_count(shape: tuple[int, int], path: str) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise _create_size_error(path)


def _create_size_error(path: str) -> UsageError:
    return UsageError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles.")


def _read_orientation(content: bytes, path: str) -> int:
    """Return the EXIF orientation of a high-bit-depth file. Only PNG has one that decoding does not apply."""
    if not content.startswith(b"\x89PNG"):
        return 1
    with open_image(content, path) as header:
        return read_exif_orientation(header, content)


def _open_upright_jpeg(content: bytes, path: str) -> EncodedJpeg | None:
    """Return `content` undecoded, if it is a baseline JPEG that needs no EXIF rotation."""
    header = read_baseline_header(content)
    if header is None or _parse_orientation(header.exif) != 1:
        return None
    _check_pixel_count((header.height, header.width), path)
    return EncodedJpeg(content, path, (header.height, header.width, 3))


def _decode_to_uint8(content: bytes, path: str) -> tuple[np.ndarray, int]:
    """Return the BGR image, with 16 bits divided by 256, and its EXIF orientation."""
    try:
        with open_image(content, path) as header:
            orientation = read_exif_orientation(header, content)
            if header.format in ("JPEG", "MPO") and not content.endswith(b"\xff\xd9"):
                header.load()  # raises for a truncated file, which OpenCV would pad with gray
            return _decode_to_bgr(content), orientation
    except UsageError:
        # A TIFF that is intact, but not of 8 bits, gets the error that asks for a pixel_range.
        if (pixels := decode_high_bit_depth(content, path)) is None:
            raise
        return convert_to_bgr(scale_to_uint8(pixels, None, path)), 1


def _decode_to_bgr(content: bytes) -> np.ndarray:
    """Decode `content` to 8-bit BGR."""
    if (image := decode_plain_jpeg(content)) is not None:
        return image
    if (image := decode_plain_png(content, "rgb")) is not None:
        return cv2.cvtColor(image, cv2.COLOR_RGB2BGR, dst=image)
    return _decode_with_opencv(content, cv2.IMREAD_COLOR)


def _decode_with_opencv(content: bytes, flags: int) -> np.ndarray:
    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise ValueError("corrupt, or in a format that OpenCV does not support")
    return image
