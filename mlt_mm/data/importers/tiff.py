"""Decoding TIFF files of more than 8 bits per sample. Pillow opens few, and OpenCV misreads some layouts."""

import struct
from collections.abc import Mapping
from io import BytesIO
from typing import IO, Any

import cv2
import numpy as np
from PIL.ExifTags import Base as Tag

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # classic and BigTIFF, in both byte orders
_SEPARATE_PLANES = 2  # PlanarConfiguration
_BLACK_IS_ZERO = 1  # PhotometricInterpretation
_LONG = 4  # the field type of a 32-bit unsigned integer
_LAYOUT_TAGS = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.BitsPerSample, Tag.Compression, Tag.Orientation),
    *(Tag.RowsPerStrip, Tag.Predictor, Tag.TileWidth, Tag.TileLength, Tag.SampleFormat),
)
_CHUNK_TAGS = (Tag.StripOffsets, Tag.StripByteCounts, Tag.TileOffsets, Tag.TileByteCounts)

Tags = Mapping[int, Any]


def read_tiff_tags(file: IO[bytes]) -> Tags | None:
    """Return the tags of the first image, or None if `file` is not a TIFF."""
    file.seek(0)
    header = file.read(16)
    if len(header) < 16 or header[:4] not in _SIGNATURES:
        return None
    from PIL import TiffImagePlugin  # importing it registers the format with Pillow

    is_big_tiff = b"+" in header[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_big_tiff else header[:8])
    file.seek(tags.next)
    tags.load(file)
    return tags


def get_bit_depth(tags: Tags) -> int:
    return int(np.max(tags.get(Tag.BitsPerSample, 1)))


def get_tiff_shape(tags: Tags) -> tuple[int, int]:
    """Return the height and width after the orientation tag, which OpenCV applies."""
    shape = tags[Tag.ImageLength], tags[Tag.ImageWidth]
    return shape[::-1] if tags.get(Tag.Orientation, 1) > 4 else shape


def decode_tiff(content: bytes) -> np.ndarray:
    """Return the stored values as (H, W) or as (H, W, 3) in BGR order, without alpha."""
    tags = read_tiff_tags(BytesIO(content)) or {}
    sample_count, bit_depth = tags.get(Tag.SamplesPerPixel, 1), get_bit_depth(tags)
    if sample_count == 1:
        return _decode_samples(content, cv2.IMREAD_ANYDEPTH)
    if tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES and sample_count <= 4:
        indices = (2, 1, 0) if sample_count > 2 else (0,)
        planes = [
            _decode_samples(_select_plane(content, tags, index), cv2.IMREAD_ANYDEPTH) for index in indices
        ]
        return np.dstack(planes) if len(planes) > 1 else planes[0]
    if sample_count not in (3, 4):
        raise ValueError(f"it has {sample_count} samples per pixel; expected 1, 3 or 4")
    # OpenCV drops alpha only up to 16 bits, and IMREAD_UNCHANGED merges bands that are not tagged as RGB.
    keeps_alpha = sample_count == 4 and bit_depth > 16
    flags = cv2.IMREAD_UNCHANGED if keeps_alpha else cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    return _decode_samples(content, flags)[..., :3]


def _decode_samples(content: bytes, flags: int) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None or pixels.itemsize == 1:
        raise ValueError("corrupt, or in a sample format that OpenCV does not support, such as float16")
    return pixels


def _select_plane(content: bytes, tags: Tags, index: int) -> bytes:
    """Return a grayscale TIFF of one plane. OpenCV decodes separate planes as if they were interleaved."""
    fields: dict[int, Any] = {tag: np.ravel(tags[tag])[:1] for tag in _LAYOUT_TAGS if tag in tags}
    for tag in filter(tags.__contains__, _CHUNK_TAGS):
        fields[tag] = np.reshape(tags[tag], (tags[Tag.SamplesPerPixel], -1))[index]
    fields[Tag.PhotometricInterpretation] = [_BLACK_IS_ZERO]
    # The pixel data keeps its offsets. The new directory and its arrays are appended to it.
    byte_order, entries, arrays = "<" if content.startswith(b"II") else ">", b"", b""
    for tag_id, values in sorted(fields.items()):
        value_or_offset = values[0] if len(values) == 1 else len(content) + len(arrays)
        entries += struct.pack(f"{byte_order}HHII", tag_id, _LONG, len(values), value_or_offset)
        arrays += np.asarray(values, f"{byte_order}u4").tobytes()
    header = content[:2] + struct.pack(f"{byte_order}HI", 42, len(content) + len(arrays))
    directory = struct.pack(f"{byte_order}H", len(fields)) + entries + bytes(4)
    return b"".join([header, content[8:], arrays, directory])
