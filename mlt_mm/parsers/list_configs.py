"""List the shipped configs, by the names that the other commands accept."""

import argparse
from collections.abc import Sequence


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", action="store_true", help="print the file paths instead of the names")
    return parser.parse_args(argv)
