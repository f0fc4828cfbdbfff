"""Evaluate a checkpoint of a classifier, a detector or a segmentor."""

import argparse
from collections.abc import Sequence

from ..utils.choices import SPLITS
from ..utils.conflicts import find_test_conflict
from .arguments import CHECKPOINT_HELP, create_run_parser


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = create_run_parser(__doc__, f"{CHECKPOINT_HELP}; or a config that is followed by one")
    parser.add_argument(
        "checkpoint", nargs="?", help="after a config: a checkpoint of the whole model, or a work directory"
    )
    parser.add_argument(
        "--split", choices=SPLITS, help="for configs/custom: the split of the data to score (default: val)"
    )
    parser.add_argument(
        "--out", help="save predictions to a .pkl file or, for a segmentor, a directory of PNGs"
    )
    parser.add_argument("--show-dir", metavar="DIR", help="save a visualization of each prediction in DIR")
    parser.add_argument("--tta", action="store_true", help="use test-time augmentation")
    parser.add_argument(
        "--submit",
        metavar="DIR",
        help="predict COCO test-dev or the Cityscapes test set, and write the submission files to DIR",
    )
    # Intermixed, so that the optional positional argument may follow a flag.
    args = parser.parse_intermixed_args(argv)
    if conflict := find_test_conflict(args, args.config):
        parser.error(conflict)
    return args
