"""Run a trained classifier, detector or segmentor on images and videos, and write overlays and JSON."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from ..utils.choices import DEFAULT_OVERLAP, MIN_SCORE
from .arguments import CHECKPOINT_HELP, add_amp_argument, add_backend_argument, add_overwrite_argument


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help=f"an ONNX file from export, {CHECKPOINT_HELP}")
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="an image, a video, or a directory of images"
    )
    parser.add_argument("--out", type=Path, default="predictions", metavar="DIR", help="default: %(default)s")
    add_overwrite_argument(parser)
    parser.add_argument("--no-overlays", action="store_true", help="write only the JSON and label maps")
    parser.add_argument(
        "--min-score",
        type=_parse_score,
        default=MIN_SCORE,
        metavar="S",
        help="the minimum score of a drawn detection (default: %(default)s)",
    )
    parser.add_argument(
        "--tile",
        action="store_true",
        help="predict a large image in overlapping tiles, instead of resizing it (detectors and segmentors)",
    )
    parser.add_argument(
        "--tile-size",
        type=_parse_tile_size,
        metavar="SIZE",
        help="such as 512 or 640x480, width first; implies --tile (default: the size of the training images)",
    )
    parser.add_argument(
        "--tile-overlap",
        type=float,
        metavar="FRACTION",
        help=f"the overlap of adjacent tiles; implies --tile (default: {DEFAULT_OVERLAP})",
    )
    parser.add_argument(
        "--attention",
        nargs=2,
        type=float,
        metavar=("X", "Y"),
        help="visualize this pixel's attention weights at each pyramid level",
    )
    parser.add_argument("--config", metavar="FILE", help="overrides the config stored in the checkpoint")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: 16 for a classifier, else 1")
    parser.add_argument(
        "--pixel-range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="the values that map to 0 and 255 in images of more than 8 bits (default: the checkpoint's)",
    )
    add_amp_argument(parser)
    add_backend_argument(parser)
    return parser.parse_args(argv)


def _parse_score(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"a score must be from 0 to 1; got {text}")
    return float(text)


def _parse_tile_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,6})(?:[xX×](\d{1,6}))?", text)):
        raise argparse.ArgumentTypeError(f"a size is one side or WIDTHxHEIGHT, such as 640x480; got {text}")
    return int(match[1]), int(match[2] or match[1])
