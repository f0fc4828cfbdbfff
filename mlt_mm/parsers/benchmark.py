"""Benchmark MLT against its literal form and other backbones, and the configs against stock components."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from ..utils.choices import (
    BASELINE_NAMES,
    BENCHMARK_PARTS,
    COMPILABLE_MODELS,
    DATASET_NAMES,
    MODES,
    PRECISIONS,
    SWIN,
)
from .arguments import (
    add_backend_argument,
    add_cfg_options_argument,
    add_overwrite_argument,
)


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    """The defaults that depend on the device are None."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="change the defaults to a two-minute selection")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=BENCHMARK_PARTS,
        help="the benchmarks to run (default: all except sizes, onnx and, on a CPU, iterations)",
    )
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=_parse_shape,
        metavar="NxHxW",
        help="the batch size, height and width of the backbone's inputs",
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=BASELINE_NAMES,
        default=list(BASELINE_NAMES),
        help="the baseline backbones",
    )
    add_backend_argument(parser, default="auto")
    parser.add_argument(
        "--cuda-graphs", action=argparse.BooleanOptionalAction, default="auto", help="default: auto"
    )
    parser.add_argument(
        "--all-paths",
        action="store_true",
        help="also time MLT on each backend, with and without CUDA graphs",
    )
    parser.add_argument(
        "--compile",
        nargs="*",
        choices=COMPILABLE_MODELS,
        help="also time these models with torch.compile (without a value: both)",
    )
    parser.add_argument("--configs", nargs="+", choices=DATASET_NAMES, default=list(DATASET_NAMES))
    parser.add_argument(
        "--data-roots",
        nargs="+",
        type=_parse_data_root,
        default=[],
        metavar="CONFIG=DIR",
        help="use these datasets instead of synthetic data",
    )
    add_cfg_options_argument(parser, "config overrides for --parts iterations, as in the train command")
    parser.add_argument(
        "--window",
        type=int,
        metavar="N",
        help="the number of training iterations per round (default: 20 on a GPU, else 1)",
    )
    parser.add_argument(
        "--coco-images", type=int, default=5000, metavar="N", help="the number of images for COCO evaluation"
    )
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="the number of timed rounds")
    parser.add_argument("--work-dir", type=Path, default="work_dirs/benchmark", help="default: %(default)s")
    add_overwrite_argument(parser)
    if parser.parse_args(argv).quick:
        parser.set_defaults(
            parts=["backbone", "inputs", "evaluation"],
            peers=[SWIN],
            configs=["coco", "cityscapes"],
            coco_images=100,
            rounds=3,
        )
    args = parser.parse_args(argv)
    if args.rounds < 2 or args.coco_images < 1 or (args.window is not None and args.window < 1):
        parser.error(
            "--rounds must be at least 2, and --coco-images and --window at least 1; "
            f"got {args.rounds}, {args.coco_images} and {args.window}"
        )
    return args


def _parse_shape(text: str) -> tuple[int, int, int]:
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", text):
        raise argparse.ArgumentTypeError(
            f"expected the batch size, height and width, such as 2x512x512; got {text!r}"
        )
    batch_size, height, width = map(int, text.split("x"))
    return batch_size, height, width


def _parse_data_root(text: str) -> tuple[str, Path]:
    name, _, directory = text.partition("=")
    if name not in DATASET_NAMES or not directory:
        raise argparse.ArgumentTypeError(
            f"expected CONFIG=DIR, where CONFIG is one of {', '.join(DATASET_NAMES)}; got {text!r}"
        )
    return name, Path(directory)
