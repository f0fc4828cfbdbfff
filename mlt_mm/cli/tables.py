"""The tables command."""

import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase

from ..paper.curves import plot_loss_curves
from ..paper.extra_rows import ExtraRow, read_extra_row
from ..paper.formats import FORMATTERS
from ..paper.runs import RunValidationResult, validate_work_dirs
from ..paper.table_specs import TABLES
from ..paper.tables import build_tables
from ..parsers.tables import parse_args
from ..utils.atomic import replace_atomically
from ..utils.choices import ALL_TABLE_NAMES
from ..utils.errors import UsageError
from ..utils.markdown import escape_unprintable
from ..utils.output_policy import check_outputs
from .error_handling import handle_errors

_MAX_PRINTED_REASONS = 4


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if args.plot and args.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"--plot expects an image file name, such as loss.png or loss.pdf; got {args.plot}")
    check_outputs(filter(None, [args.plot]), [], args.overwrite)
    table_names = args.table or ALL_TABLE_NAMES
    extra_rows = []
    for label, work_dir in args.extra_row:
        extra_rows.append(read_extra_row(label, Path(work_dir), is_trusted=args.trust_config))
        _check_row_is_printed(extra_rows[-1], table_names)
    extra_work_dirs = [Path(work_dir).resolve() for _, work_dir in args.extra_row]
    results = [
        result
        for result in validate_work_dirs(args.work_dirs)
        if result.work_dir.resolve() not in extra_work_dirs
    ]
    for result in results:
        if result.reasons:
            _print_rejection(result)
    valid_runs = [result for result in results if not result.reasons]
    if args.plot:
        figure = plot_loss_curves(valid_runs)
        with replace_atomically(args.plot) as temporary_path:
            figure.savefig(temporary_path, format=args.plot.suffix[1:].lower())
    for index, table in enumerate(build_tables(table_names, valid_runs, extra_rows)):
        print("\n" * bool(index) + FORMATTERS[args.format](table), end="", flush=True)


def _check_row_is_printed(row: ExtraRow, table_names: Sequence[str]) -> None:
    names = [name for name, table in TABLES.items() if table.dataset == row.dataset]
    if not any(name.startswith(tuple(table_names)) for name in names):
        raise UsageError(
            f"--extra-row {row.label!r} belongs to the tables of {row.dataset}. Add --table {names[0]}."
        )


def _print_rejection(result: RunValidationResult) -> None:
    reasons = list(result.reasons)
    if len(reasons) > _MAX_PRINTED_REASONS:
        reasons[_MAX_PRINTED_REASONS:] = [f"and {len(reasons) - _MAX_PRINTED_REASONS} more"]
    similar_row = f" (most similar row: {result.config})" if result.config else ""
    heading = f"{result.work_dir} is excluded{similar_row}:"
    print(*map(escape_unprintable, [heading, *reasons]), sep="\n  ", file=sys.stderr)
