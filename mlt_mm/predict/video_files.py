"""Recognizes video files, and detects truncation from the sizes that their containers declare."""

import os
import re
from pathlib import Path
from typing import IO, Any

from ..utils.errors import UsageError

VIDEO_EXTENSIONS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".mpg", ".mpeg", ".mts", ".m2ts")
_MP4_SIGNATURE = re.compile(rb".{4}(ftyp|moov|mdat|wide|free|skip)", re.DOTALL)
_AVI_SIGNATURE = re.compile(rb"RIFF.{4}AVI ", re.DOTALL)
_MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
# ASF, and MPEG program and transport streams. They are not checked for truncation.
_STREAM_SIGNATURE = re.compile(rb"\x30\x26\xb2\x75|\0\0\x01[\xba\xb3]|G.{187}G|.{4}G.{191}G", re.DOTALL)
_MAX_BOX_COUNT = 1_000_000


def is_video(source: Any) -> bool:
    """Return whether `source` is a path with the extension of a video, and not a directory."""
    return (
        isinstance(source, str | os.PathLike)
        and os.fspath(source).lower().endswith(VIDEO_EXTENSIONS)
        and not os.path.isdir(source)  # noqa: PTH112  (it never raises)
    )


def count_missing_bytes(path: str) -> int:
    """Return by how many bytes the video at `path` is shorter than its container declares.

    Raise unless it is a local video file. FFmpeg would also open a URL, or the entries of a playlist. The
    frame count in a header cannot show truncation, as it may be an estimate or include trimmed frames.
    """
    if not Path(path).is_file():
        raise UsageError(f"There is no video file at {path}. Check the path; only local files are opened.")
    with Path(path).open("rb") as file:
        header, file_size = file.read(512), os.fstat(file.fileno()).st_size
        if _MP4_SIGNATURE.match(header):
            declared_size = _read_mp4_size(file)
        elif _AVI_SIGNATURE.match(header):
            size = int.from_bytes(header[4:8], "little")
            declared_size = 0 if size == 0xFFFFFFFF else 8 + size  # unknown, if it was written to a pipe
        elif header.startswith(_MATROSKA_SIGNATURE):
            declared_size = _read_matroska_size(header)
        elif _STREAM_SIGNATURE.match(header):
            declared_size = 0
        else:
            raise UsageError(
                f"{path} is not an MP4, MOV, Matroska, WebM, AVI, WMV or MPEG video. Copy it again, or "
                "convert it to MP4."
            )
    return max(declared_size - file_size, 0)


def _read_mp4_size(file: IO[bytes]) -> int:
    """Return the end of the last top-level box. Some cameras append other data after it."""
    end = 0
    for _ in range(_MAX_BOX_COUNT):
        file.seek(end)
        header = file.read(16)
        size = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4], "big")
        if size < 8 or not re.fullmatch(rb"[a-z]{4}", header[4:8]):
            break
        end += size
    return end


def _read_matroska_size(header: bytes) -> int:
    """Return the end of the second EBML element, the segment, or 0 if its size is unknown."""
    end = 0
    for _ in range(2):
        field = header[end + 4 : end + 12] or b"\xff"  # after the element's ID
        length = 9 - field[0].bit_length()  # the leading zero bits give the length of the size
        unknown_size = (1 << 7 * length) - 1
        if (size := int.from_bytes(field[:length], "big") & unknown_size) == unknown_size:
            return 0
        end += 4 + length + size
    return end
