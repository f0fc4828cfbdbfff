"""The export command."""

from collections.abc import Sequence
from functools import partial

from ..compat.mmpretrain_mmdet import skip_mmdet_import
from ..export import require_onnx
from ..parsers.export import parse_args
from .error_handling import handle_errors


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if not args.config:
        skip_mmdet_import()
    require_onnx()
    from ..export.writing import export_onnx

    export_onnx(
        args.checkpoint,
        args.out,
        config=args.config,
        part=args.part,
        calibration_directory=args.int8,
        max_images=args.images,
        min_agreement=args.min_agreement / 100,
        overwrite=args.overwrite,
        log=partial(print, flush=True),
    )
