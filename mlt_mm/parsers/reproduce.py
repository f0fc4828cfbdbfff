"""Train the rows of the paper's tables, locally or on Slurm. Run the command again to resume."""

import argparse
import shlex
from collections.abc import Sequence
from typing import Any

from ..utils.choices import DATASET_NAMES, RESULT_TABLE_NAMES
from .arguments import add_cfg_options_argument, parse_positive_integer

# This command sets these config keys itself.
_RESERVED_OPTION_PREFIXES = (
    *("data_root=", "work_dir=", "load_from=", "resume=", "model.backbone.init_cfg"),
    *("total_batch", "train_dataloader.batch_size", "auto_scale_lr"),
)


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)

    def add_list_argument(name: str, metavar: str, help: str, **options: Any) -> None:
        parser.add_argument(
            name, nargs="+", action="extend", default=[], metavar=metavar, help=help, **options
        )

    add_list_argument(
        "--table",
        "N",
        "a table from 3 to 7, or a part such as 6a",
        required=True,
        type=str.lower,
        choices=sorted({*RESULT_TABLE_NAMES, *(name[0] for name in RESULT_TABLE_NAMES)}),
    )
    add_list_argument("--rows", "ROW", "all, row labels or config names (default: mlt, with its ablations)")
    add_list_argument(
        "--data-root",
        "DATASET=DIR",
        f"DATASET is one of {', '.join(DATASET_NAMES)} (default: the config's path)",
        type=_parse_dataset_value,
    )
    parser.add_argument(
        "--work-dir",
        default="work_dirs",
        metavar="DIR",
        help="each job uses DIR/CONFIG (default: %(default)s)",
    )
    parser.add_argument(
        "--pretrained", metavar="FILE", help="MLT's ImageNet weights, instead of training them"
    )
    add_list_argument(
        "--gpus",
        "[DATASET=]N",
        "GPUs per job (default: the recipe's count, if available)",
        type=_parse_dataset_count,
    )
    add_list_argument(
        "--accumulate", "[DATASET=]N", "accumulate gradients over N micro-batches", type=_parse_dataset_count
    )
    parser.add_argument("--amp", action="store_true", help="train with automatic mixed precision")
    add_cfg_options_argument(parser, "config overrides for every job, as in the train command")
    parser.add_argument("--smoke-test", action="store_true", help="run a few small iterations of each job")
    parser.add_argument("--trial", action="store_true", help="accept runs that deviate from the paper")
    parser.add_argument("--dry-run", action="store_true", help="print and check the plan, but start nothing")
    slurm = parser.add_argument_group("Slurm")
    slurm.add_argument("--slurm", metavar="PARTITION", help="submit the jobs with sbatch")
    slurm.add_argument("--gpus-per-node", metavar="N", type=parse_positive_integer, help="default: 8")
    slurm.add_argument("--cpus-per-task", metavar="N", type=parse_positive_integer, help="default: 5")
    slurm.add_argument(
        "--sbatch", metavar="OPTIONS", type=_split_options, help='such as --sbatch="--time=2-0 --account=lab"'
    )
    args = parser.parse_args(argv)
    if not args.slurm and (args.gpus_per_node or args.cpus_per_task or args.sbatch):
        parser.error("--gpus-per-node, --cpus-per-task and --sbatch need --slurm PARTITION")
    if args.pretrained and args.pretrained.lower() == "none":
        parser.error("--pretrained none is not the paper's recipe. For such a run, use tools/train.py.")
    for option in args.cfg_options:
        if option.startswith(_RESERVED_OPTION_PREFIXES):
            parser.error(
                f"--cfg-options does not accept {option!r}, because this command sets the batch size, the "
                "paths and the pretrained weights."
            )
    return args


def _parse_dataset_value(text: str) -> tuple[str, str]:
    dataset, _, value = text.partition("=")
    if dataset not in DATASET_NAMES or not value:
        raise argparse.ArgumentTypeError(
            f"expected DATASET=VALUE, where DATASET is one of {', '.join(DATASET_NAMES)}; got {text!r}"
        )
    return dataset, value


def _parse_dataset_count(text: str) -> tuple[str, int]:
    """Parse `[DATASET=]N`. The dataset is an empty string if `text` has none."""
    dataset, value = _parse_dataset_value(text) if "=" in text else ("", text)
    return dataset, parse_positive_integer(value)


def _split_options(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid shell syntax: {error}") from error
