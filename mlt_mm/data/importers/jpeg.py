"""Decoding plain JPEG files with simplejpeg, which returns the same pixels as OpenCV in less time."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

_PLAIN_COLOR_SPACES = ("YCbCr", "Gray")  # simplejpeg and OpenCV convert CMYK differently
_BASELINE_FRAME_MARKER, _SCAN_MARKER, _APP1_MARKER = 0xFFC0, 0xFFDA, 0xFFE1
_CONTEXT_ROW_COUNT = 2  # chroma upsampling reads the next row of chroma samples


class JpegHeader(NamedTuple):
    height: int
    width: int
    height_offset: int  # in bytes, from the start of the file
    exif: bytes


def read_baseline_header(content: bytes) -> JpegHeader | None:
    """Return the header of `content` if it is a baseline JPEG with a single scan and an end marker."""
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return None
    offset, height_offset, exif = 2, 0, b""
    while offset + 10 <= len(content) and content[offset] == 0xFF:
        marker, length, scan_component_count = struct.unpack_from(">HHB", content, offset)
        if marker == _APP1_MARKER and content.startswith(b"Exif\0\0", offset + 4):
            exif = exif or content[offset + 4 : offset + 2 + length]
        elif marker == _BASELINE_FRAME_MARKER:
            height_offset = offset + 5
        elif marker == _SCAN_MARKER and height_offset:
            height, width, component_count = struct.unpack_from(">HHB", content, height_offset)
            is_supported = height and width and component_count == scan_component_count
            return JpegHeader(height, width, height_offset, exif) if is_supported else None
        offset += 2 + length
    return None


def decode_plain_jpeg(content: bytes, min_row_count: int | None = None) -> np.ndarray | None:
    """Decode `content` to BGR. Return None if it is no YCbCr or grayscale JPEG, or may be corrupt.

    With `min_row_count`, only that many rows from the top are valid, and the others may be missing.
    """
    try:
        height, _, color_space, _ = simplejpeg.decode_jpeg_header(content)
        if color_space not in _PLAIN_COLOR_SPACES:
            return None
        row_count = height if min_row_count is None else min_row_count + _CONTEXT_ROW_COUNT
        if row_count < height and (header := read_baseline_header(content)):
            # A lower height in the header stops the decoder early, and it warns of the unused data. In a file
            # with several scans, that warning could hide an error in a later scan.
            view, offset = memoryview(content), header.height_offset
            shortened = b"".join((view[:offset], struct.pack(">H", row_count), view[offset + 2 :]))
            return simplejpeg.decode_jpeg(shortened, "BGR", strict=False)
        return simplejpeg.decode_jpeg(content, "BGR")
    except (ValueError, KeyError):  # KeyError: a chroma subsampling that simplejpeg has no name for
        return None
