"""Decoding plain 8-bit PNG files, such as those of Cityscapes, with kornia-rs in half of OpenCV's time."""

import struct
from collections.abc import Iterator
from functools import partial

import kornia_rs
import numpy as np

from .decoded_cache import decode_with_cache

_HEADER_PREFIX = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_DEPTH_AND_COLOR_TYPE = {"mono": b"\x08\x00", "rgb": b"\x08\x02"}
_UNSUPPORTED_CHUNKS = {b"tRNS", b"acTL"}  # transparency and animation


def decode_plain_png(content: bytes, mode: str) -> np.ndarray | None:
    """Decode `content` to (H, W, C). Return None unless it is a plain PNG of `mode`, 'mono' or 'rgb'."""
    if not content.startswith(_HEADER_PREFIX) or content[24:26] != _DEPTH_AND_COLOR_TYPE[mode]:
        return None
    if not _UNSUPPORTED_CHUNKS.isdisjoint(_iterate_chunk_names(content)):
        return None
    width, height = struct.unpack_from(">II", content, 16)
    decode = partial(kornia_rs.io.decode_image_png_u8, content, (height, width), mode)
    return decode_with_cache(content, decode) if mode == "rgb" else decode()  # masks decode quickly


def has_exif(content: bytes) -> bool:
    return b"eXIf" in _iterate_chunk_names(content)


def _iterate_chunk_names(content: bytes) -> Iterator[bytes]:
    offset = 8
    while offset + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, offset)
        yield name
        offset += length + 12
