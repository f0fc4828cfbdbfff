"""The train command."""

from collections.abc import Sequence
from typing import Any

from mmengine.dist import is_main_process

from ..apis import train_model
from ..parsers import train as parser
from .arguments import convert_arguments
from .error_handling import handle_errors


def parse_args(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the keyword arguments of `train_model`."""
    return convert_arguments(parser.parse_args(argv))


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_args(argv)
    result = train_model(**arguments)
    if is_main_process() and not arguments["smoke_test"]:
        print(f"\n{result.format_summary()}", flush=True)
