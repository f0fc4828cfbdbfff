"""The predict command."""

import sys
from collections.abc import Sequence

from ..checkpoint.selection import resolve_checkpoint
from ..compat.mmpretrain_mmdet import skip_mmdet_import
from ..data.images import format_size
from ..data.paths import list_dataset_directories
from ..engine.backend import find_backbones
from ..parsers.predict import parse_args
from ..predict import Predictor
from ..predict.job import PredictionJob
from ..predict.outputs import InputFiles, ResultWriter, find_input_files
from ..utils.errors import format_count
from ..utils.output_policy import check_outside_datasets
from .error_handling import handle_errors

PARTIAL_FAILURE_STATUS = 3  # 1 is an error that stopped the run, and 2 is argparse's usage error


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if not args.config:
        skip_mmdet_import()
    files, checkpoint = find_input_files(args.inputs), resolve_checkpoint(args.checkpoint)
    writer = ResultWriter(args.out, args.overwrite, not args.no_overlays, args.min_score)
    writer.check_output_paths(files, [checkpoint, *filter(None, [args.config])])
    predictor = Predictor(
        checkpoint,
        args.config,
        args.device,
        amp=args.amp,
        backend=args.backend,
        pixel_range=args.pixel_range,
        tile=args.tile,
        tile_size=args.tile_size,
        tile_overlap=args.tile_overlap,
        image_count=None if files.videos else len(files.images),
    )
    outputs = (args.out / name for name in (*files.images, *files.videos))
    check_outside_datasets(outputs, list_dataset_directories(predictor.trained.cfg))
    for backbone in find_backbones(predictor.trained.model):
        backbone.execution.log = lambda level, message: print(message, file=sys.stderr)
    job = PredictionJob(predictor, writer, args.attention, args.batch_size)
    for failure in job.run(files):
        print(f"error: {failure.message}", file=sys.stderr)
    _print_summary(job, files)
    if job.failure_counts:
        sys.exit(PARTIAL_FAILURE_STATUS)


def _print_summary(job: PredictionJob, files: InputFiles) -> None:
    counts = [
        f"{len(paths) - job.failure_counts[kind]} of {format_count(len(paths), kind)}"
        for kind, paths in (("image", files.images), ("video", files.videos))
        if paths
    ]
    print(f"Results for {' and '.join(counts)} are in {job.writer.output_directory}")
    if skipped := files.skipped_videos:
        print(
            f"Skipped {format_count(len(skipped), 'video')} in the input directories. Pass each video as a "
            f"file, such as {skipped[0]}."
        )
    if (large := list(job.large_sources)) and (size := job.predictor.training_size):
        subject = f"{large[0]} is" if len(large) == 1 else f"{len(large)} inputs, such as {large[0]}, are"
        print(
            f"{subject} over twice the size of the training images ({format_size(size)}). If the objects "
            "have the same size in pixels as in training, pass --tile."
        )
