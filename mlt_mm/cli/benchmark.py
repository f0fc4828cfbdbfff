"""The benchmark command."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from mmengine.device import get_device

from ..benchmark.backbones import DTYPES
from ..benchmark.suite import BenchmarkOptions, run_suite
from ..engine.optim.amp import has_bfloat16
from ..export import require_onnx
from ..parsers.benchmark import parse_args
from ..utils.choices import BENCHMARK_PARTS, COMPILABLE_MODELS
from ..utils.errors import UsageError
from .arguments import parse_overrides
from .error_handling import handle_errors

GPU_SHAPES = [(16, 224, 224), (128, 224, 224), (2, 512, 1024), (1, 800, 1344), (1, 224, 224)]
CPU_SHAPES = [(1, 224, 224), (16, 224, 224), (2, 512, 512), (1, 512, 1024), (1, 800, 1344)]


def _set_device_defaults(args: argparse.Namespace) -> None:
    on_gpu = get_device() == "cuda"
    shapes = GPU_SHAPES if on_gpu else CPU_SHAPES
    precisions = list(DTYPES) if has_bfloat16() else ["fp32"]
    if args.quick:
        shapes, precisions = (shapes[1::2], precisions[-1:]) if on_gpu else (shapes[:3:2], ["fp32"])
    excluded_parts = ["sizes", "onnx"] if on_gpu else ["sizes", "onnx", "iterations"]
    args.parts = args.parts or [part for part in BENCHMARK_PARTS if part not in excluded_parts]
    args.shapes = args.shapes or shapes
    args.precisions = args.precisions or precisions
    args.window = args.window or (20 if on_gpu else 1)


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    _set_device_defaults(args)
    if "bf16" in args.precisions and not has_bfloat16():
        raise UsageError("This device emulates bfloat16, which is ten times slower. Pass --precisions fp32.")
    if "onnx" in args.parts:
        require_onnx()
    options = BenchmarkOptions(
        parts=args.parts,
        shapes=args.shapes,
        precisions=args.precisions,
        modes=args.modes,
        baselines=args.peers,
        execution={"backend": args.backend, "cuda_graphs": args.cuda_graphs},
        all_paths=args.all_paths,
        compiled_models=() if args.compile is None else args.compile or COMPILABLE_MODELS,
        configs=args.configs,
        data_roots=dict(args.data_roots),
        cfg_options=parse_overrides(args.cfg_options),
        window_length=args.window,
        coco_image_count=args.coco_images,
        rounds=args.rounds,
        work_dir=args.work_dir,
        overwrite=args.overwrite,
    )
    paths = run_suite(options, report=partial(print, file=sys.stdout, flush=True))
    print(f"\nSaved {', '.join(path.name for path in paths)} in {args.work_dir}")
