"""The prepare_data command."""

from collections.abc import Sequence

from ..data.importers.benchmarks import prepare_cityscapes, prepare_imagenet
from ..parsers.prepare_data import parse_args
from .error_handling import handle_errors


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    output_directory = args.out or args.directory
    if args.dataset == "imagenet":
        print(prepare_imagenet(args.directory, output_directory, args.labels))
    else:
        print(prepare_cityscapes(args.directory, output_directory))
    print(f"Train with --data-root {output_directory}")
