"""The test command."""

from collections.abc import Sequence
from typing import Any

from ..apis import test_model
from ..parsers import test as parser
from .arguments import convert_arguments
from .error_handling import handle_errors


def parse_args(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the keyword arguments of `test_model`."""
    return convert_arguments(parser.parse_args(argv))


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    test_model(**parse_args(argv))
