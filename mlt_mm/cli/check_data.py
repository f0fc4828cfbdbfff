"""The check_data command."""

from collections.abc import Sequence
from typing import Any

from ..apis import DatasetError, DatasetReport, UsageError, check_dataset
from ..data.validation.problems import format_list
from ..parsers import check_data as parser
from ..utils.errors import format_count
from .arguments import convert_arguments
from .error_handling import handle_errors


def parse_args(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the keyword arguments of `check_dataset`."""
    return convert_arguments(parser.parse_args(argv))


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    try:
        report = check_dataset(**parse_args(argv))
    except DatasetError as error:
        print(*error.problems, sep="\n", flush=True)
        raise
    _print_class_counts(report)
    if report.problems:
        print("", *report.problems, sep="\n", flush=True)
        raise UsageError(f"The data has {format_count(len(report.problems), 'problem')}, listed above.")
    print(f"\nNo problems. Open {report.samples_path} to verify that the labels match the augmented images.")


def _print_class_counts(report: DatasetReport) -> None:
    if report.classes and report.class_counts:
        print(f"\n{report.count_unit.capitalize()} of each class:\n{report.format_class_counts()}")
    if report.missing_classes:
        print(f"\nTraining has no example of {format_list(report.missing_classes)}.")
