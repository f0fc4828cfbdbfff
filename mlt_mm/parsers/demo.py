"""Train and test a small MLT on all four tasks, on generated data."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, default="work_dirs/demo", help="default: %(default)s")
    return parser.parse_args(argv)
