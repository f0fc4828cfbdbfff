"""Export a trained model to ONNX with dynamic batch size, height and width, and verify it in ONNX Runtime."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .arguments import CHECKPOINT_HELP, add_overwrite_argument


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument("out", type=Path, help="NAME.onnx")
    parser.add_argument("--config", metavar="FILE", help="overrides the config stored in the checkpoint")
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument(
        "--backbone",
        dest="part",
        action="store_const",
        const="backbone",
        help="export only the backbone, with one feature map for each stage",
    )
    parts.add_argument(
        "--backbone-and-neck",
        dest="part",
        action="store_const",
        const="backbone and neck",
        help="export only the feature maps that the head of a detector or segmentor receives",
    )
    parser.add_argument(
        "--int8", type=Path, metavar="DIR", help="quantize to int8, calibrated on the images in DIR"
    )
    parser.add_argument(
        "--images",
        type=int,
        default=200,
        metavar="N",
        help="the number of images that --int8 uses (default: %(default)s)",
    )
    parser.add_argument(
        "--min-agreement",
        type=float,
        default=90,
        metavar="PERCENT",
        help="write nothing if the agreement of int8 with float32 is lower (default: %(default)s)",
    )
    add_overwrite_argument(parser)
    args = parser.parse_args(argv)
    if args.images < 4 or not 0 <= args.min_agreement <= 100:
        parser.error("--images must be at least 4, and --min-agreement from 0 to 100")
    return args
