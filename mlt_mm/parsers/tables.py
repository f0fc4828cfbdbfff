"""Print the paper's tables, with its values next to our parameter and FLOP counts and your runs' scores."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..utils.choices import ALL_TABLE_NAMES, RESULT_TABLE_NAMES, TABLE_FORMATS
from .arguments import (
    add_overwrite_argument,
)


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "work_dirs",
        nargs="*",
        type=Path,
        metavar="WORK_DIR",
        help="the work directory of a run, or a directory that contains several",
    )
    parser.add_argument(
        "--table",
        action="append",
        type=str.lower,
        choices=sorted({*ALL_TABLE_NAMES, *(name[0] for name in RESULT_TABLE_NAMES)}),
        help="the table to print; can be repeated (default: all)",
    )
    parser.add_argument(
        "--extra-row",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "WORK_DIR"),
        help="add a run with any settings as a row that is marked as not in the paper; can be repeated",
    )
    parser.add_argument(
        "--trust-config",
        action="store_true",
        help="let the logged config of an extra row import and build custom modules, which runs their code",
    )
    parser.add_argument("--format", choices=TABLE_FORMATS, default="markdown", help="default: %(default)s")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="save the loss curves of Figure 6 as a .png or .pdf file"
    )
    add_overwrite_argument(parser)
    args = parser.parse_args(argv)
    if args.trust_config and not args.extra_row:
        parser.error("--trust-config needs --extra-row")
    return args
