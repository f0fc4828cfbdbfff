"""Read a config's whole dataset, and list every problem that would stop or degrade training."""

import argparse
from collections.abc import Sequence

from .arguments import create_data_parser


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = create_data_parser(__doc__)
    parser.add_argument("--workers", type=int, help="number of reader processes (default: one per CPU core)")
    return parser.parse_args(argv)
