"""Decodes and encodes videos one frame at a time, with the FFmpeg backend of OpenCV."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from PIL import Image

from ..tasks.prediction import FramePosition
from ..utils.errors import UsageError, format_count
from .video_files import count_missing_bytes

# MPEG-4 Part 2. The wheels have no H.264 encoder, and their VP8 and VP9 encoders take 15 times as long.
_FOURCC = "mp4v"
_MAX_ENCODED_SIDE = 8190
_MAX_TIME_BASE = 65_535  # the codec's limit for the numerator of the frame rate
_MAX_CONSECUTIVE_READ_ERRORS = 1000
_FRAME_COUNT_TOLERANCE = 3  # Matroska's count is derived from the duration, which includes the audio


@dataclass(frozen=True)
class Frame:
    pixels: np.ndarray  # BGR, rotated as a player shows it
    position: FramePosition


@dataclass(frozen=True)
class VideoProperties:
    size: tuple[int, int]  # width and height, after rotation
    frame_rate: float
    frame_count: int | None  # from the header, where it may be an estimate


def read_video_properties(path: str) -> VideoProperties:
    with _open_video(path) as (capture, _):
        return _get_properties(capture)


def read_frames(path: str) -> Iterator[Frame]:
    """Yield the frames of the video at `path`. If it is damaged, raise after the last decodable one."""
    with _open_video(path) as (capture, missing_byte_count):
        properties, index, seconds, start = _get_properties(capture), 0, 0.0, 0.0
        while (pixels := capture.read()[1]) is not None:
            reported = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            # A frame without a presentation time, such as the last B-frame of an AVI, reports 0.
            seconds = reported if index == 0 or reported > 0 else seconds + 1 / properties.frame_rate
            start = seconds if index == 0 else start
            yield Frame(pixels, FramePosition(index, round(seconds - start, 6)))
            index += 1
        # OpenCV reports a decoding error as the end of the file, but then reads on.
        is_corrupt = any(capture.grab() for _ in range(_MAX_CONSECUTIVE_READ_ERRORS))
    if missing_byte_count or is_corrupt or index == 0:
        cause = f"is truncated by {missing_byte_count:,} bytes" if missing_byte_count else "is corrupt"
        raise _create_decoding_error(path, f"{cause}: decoding stopped after {format_count(index, 'frame')}")
    if (properties.frame_count or 0) > index + _FRAME_COUNT_TOLERANCE:  # FFmpeg skips some damage by itself
        warnings.warn(
            f"{path} has {format_count(index, 'decodable frame')}, but its header implies "
            f"{properties.frame_count}. It may be damaged, be trimmed, or have a variable frame rate.",
            stacklevel=1,
        )


class VideoEncoder:
    """Writes an MP4 file to `path`. Errors name `source`, the video that has `properties`."""

    def __init__(self, path: Path, properties: VideoProperties, source: str) -> None:
        self._source, self._size, self._frame_count = source, properties.size, 0
        if max(self._size) > _MAX_ENCODED_SIDE:
            raise self._create_error(f"a side is over {_MAX_ENCODED_SIDE} pixels")
        frame_rate = properties.frame_rate
        decimal_count = max(int(np.log10(_MAX_TIME_BASE / frame_rate)), 0)
        # The chroma planes have half the resolution, and OpenCV would crop an odd side.
        width, height = (side + side % 2 for side in self._size)
        with ExitStack() as stack:
            self._link = stack.enter_context(_link_with_plain_name(path, "video.mp4"))
            self._writer = cv2.VideoWriter(
                self._link,
                cv2.CAP_FFMPEG,
                cv2.VideoWriter.fourcc(*_FOURCC),
                round(frame_rate, decimal_count),
                (width, height),
            )
            if not self._writer.isOpened():
                raise self._create_error(f"OpenCV's {_FOURCC} encoder could not open the output")
            stack.callback(self._writer.release)
            self.close = stack.pop_all().close

    def write(self, image: Image.Image) -> None:
        pixels = cv2.cvtColor(np.asarray(image.resize(self._size)), cv2.COLOR_RGB2BGR)
        width, height = self._size
        self._writer.write(cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE))
        self._frame_count += 1

    def finish(self) -> None:
        """Complete the file, and check it. OpenCV does not raise for a failed write, as on a full disk."""
        self._writer.release()
        capture = cv2.VideoCapture(self._link, cv2.CAP_FFMPEG)
        if capture.get(cv2.CAP_PROP_FRAME_COUNT) != self._frame_count or count_missing_bytes(self._link):
            raise self._create_error("the output is incomplete, and the disk may be full")

    def _create_error(self, cause: str) -> UsageError:
        return UsageError(
            f"The annotated video for {self._source} cannot be written: {cause}. With --no-overlays, only "
            "the JSON Lines file is written."
        )


@contextmanager
def _open_video(path: str) -> Iterator[tuple[cv2.VideoCapture, int]]:
    """Yield the capture for `path`, and the number of bytes by which the file is truncated."""
    missing_byte_count = count_missing_bytes(path)
    with _link_with_plain_name(Path(path), f"video{Path(path).suffix}") as link:
        capture = cv2.VideoCapture(link, cv2.CAP_FFMPEG)
    try:
        if not (capture.isOpened() and capture.get(cv2.CAP_PROP_FPS) > 0):
            cause = "is truncated" if missing_byte_count else "has no video stream that OpenCV can decode"
            raise _create_decoding_error(path, cause)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # the default differs between versions
        yield capture, missing_byte_count
    finally:
        capture.release()


def _get_properties(capture: cv2.VideoCapture) -> VideoProperties:
    size = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
    frame_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    return VideoProperties(size, capture.get(cv2.CAP_PROP_FPS), frame_count if frame_count > 0 else None)


@contextmanager
def _link_with_plain_name(path: Path, name: str) -> Iterator[str]:
    """Yield a temporary link to `path`.

    FFmpeg reads a colon in a name as a protocol and selects the output format by the extension, and OpenCV
    accepts only names that are valid UTF-8.
    """
    with TemporaryDirectory() as directory:
        Path(directory, name).symlink_to(path.absolute())
        yield str(Path(directory, name))


def _create_decoding_error(path: str, cause: str) -> UsageError:
    return UsageError(f"{path} {cause}. Copy it again, or convert it to MP4 with H.264.")
