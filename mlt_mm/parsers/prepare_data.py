"""Prepare the official download of a dataset for its config. COCO and ADE20K need only unzipping."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["imagenet", "cityscapes"])
    parser.add_argument("directory", type=Path, help="the directory of the unpacked download")
    parser.add_argument(
        "--out", type=Path, help="for a read-only directory: write here, and link to the images"
    )
    parser.add_argument(
        "--labels", type=Path, help="ImageNet's devkit or LOC_val_solution.csv, if not in the directory"
    )
    return parser.parse_args(argv)
