"""The command-line arguments that several commands share."""

import argparse
import re

from ..utils.choices import ARCH_NAMES, BACKENDS, DOTTED_KEY_PATTERN, EXIF_CHOICES, LAUNCHERS

CHECKPOINT_HELP = "a work directory, a checkpoint, or published weights (a file, a directory or hf-hub:NAME)"
_CONFIG_HELP = (
    "a config file, the name of a shipped config, or a task: classification, object_detection, "
    "instance_segmentation or semantic_segmentation"
)


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace existing output files; inputs are never replaced"
    )


def add_amp_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--amp", action="store_true", help="use mixed precision: bfloat16, or float16 on GPUs that lack it"
    )


def add_backend_argument(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default=default,
        help="run MLT on Triton kernels or on torch operators; auto selects a verified backend",
    )


def add_cfg_options_argument(parser: argparse.ArgumentParser, help: str) -> None:
    """Add --cfg-options, as a list of unparsed arguments for `parse_overrides`."""
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        type=_validate_override,
        default=[],
        metavar="KEY=VALUE",
        help=help,
    )


def create_data_parser(description: str | None, config_help: str = _CONFIG_HELP) -> argparse.ArgumentParser:
    """Create a parser for the fields of `DataOptions`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("config", help=config_help)
    parser.add_argument(
        "--work-dir", help="directory for logs and checkpoints (default: work_dirs/CONFIG_NAME)"
    )
    parser.add_argument(
        "--data-root", metavar="DIR", help="replace the root of every dataset and evaluator path with DIR"
    )
    parser.add_argument(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="for configs/custom: the class names, or a file with one name per line",
    )
    parser.add_argument(
        "--ignore-index",
        type=int,
        metavar="N",
        help="for configs/custom: the mask value that is excluded from the loss and the metrics",
    )
    parser.add_argument(
        "--exif",
        choices=EXIF_CHOICES,
        help="whether the labels refer to images after their EXIF rotation, if the image size is ambiguous",
    )
    add_cfg_options_argument(
        parser, 'override config entries, such as model.backbone.with_cp=True or key="[1,2]"'
    )
    add_overwrite_argument(parser)
    return parser


def create_run_parser(description: str | None, config_help: str = _CONFIG_HELP) -> argparse.ArgumentParser:
    """Create a parser for the fields of `RunOptions`."""
    parser = create_data_parser(description, config_help)
    parser.add_argument("--arch", choices=ARCH_NAMES, help="the size of MLT, which replaces the config's")
    add_backend_argument(parser)
    add_amp_argument(parser)
    parser.add_argument("--compile", action="store_true", help="run the backbone through torch.compile")
    parser.add_argument(
        "--verbose", action="store_true", help="print the whole log, including the environment and the config"
    )
    parser.add_argument("--launcher", choices=LAUNCHERS, help="default: pytorch under torchrun, else none")
    parser.add_argument("--local-rank", "--local_rank", type=int, default=0, help="set by the launcher")
    return parser


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer; got {text!r}")
    return int(text)


def _validate_override(argument: str) -> str:
    """Return `argument`, if `parse_overrides` can parse it."""
    key, separator, text = argument.partition("=")
    if not (separator and re.fullmatch(DOTTED_KEY_PATTERN, key)):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, with no spaces around the =; got {argument!r}")
    if re.match(r"[\[('\" ]*(dict\(|\{['\"]?\w+['\"]?: )", text):
        raise argparse.ArgumentTypeError(f"cannot parse the dict in {argument!r}. Set each of its keys.")
    is_sequence = "," in text or re.fullmatch(r"\(.*\)|\[.*\]", text.strip("'\" "))
    if is_sequence and (text.count("(") != text.count(")") or text.count("[") != text.count("]")):
        raise argparse.ArgumentTypeError(f"found unbalanced brackets in {argument!r}")
    return argument
