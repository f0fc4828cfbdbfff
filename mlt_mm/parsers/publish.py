"""Write a checkpoint's weights, config and hash for distribution, without its training state."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .arguments import add_overwrite_argument


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a checkpoint, or a work directory for its best checkpoint")
    parser.add_argument("name", type=Path, help="writes NAME-HASH.safetensors and NAME-HASH.py")
    parser.add_argument(
        "--hub",
        action="store_true",
        help="write NAME as a directory in the Hugging Face layout; uploads nothing",
    )
    parser.add_argument(
        "--repository", metavar="OWNER/NAME", help="with --hub: the name in the card's examples"
    )
    parser.add_argument(
        "--license", metavar="ID", help="with --hub: the weights' license, such as apache-2.0"
    )
    parser.add_argument("--backbone", action="store_true", help="publish only the backbone, for --pretrained")
    parser.add_argument("--weights", choices=["ema", "raw"], help="default: ema, if the checkpoint has them")
    parser.add_argument("--config", metavar="FILE", help="replace the config stored in the checkpoint")
    add_overwrite_argument(parser)
    return parser.parse_args(argv)
