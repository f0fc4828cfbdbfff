"""Train a classifier, a detector or a segmentor."""

import argparse
from collections.abc import Sequence

from .arguments import create_run_parser, parse_positive_integer


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = create_run_parser(__doc__)
    parser.add_argument(
        "--epochs",
        type=parse_positive_integer,
        metavar="N",
        help="train for N epochs; the learning rate schedule is scaled to them",
    )
    parser.add_argument("--lr", type=float, help="the peak learning rate")
    parser.add_argument(
        "--batch-size",
        type=parse_positive_integer,
        metavar="N",
        help="the total batch size, over all GPUs and accumulation steps",
    )
    parser.add_argument(
        "--image-size",
        type=parse_positive_integer,
        metavar="PIXELS",
        help="for configs/custom: the longer side to which images are resized, or a classifier's crop size",
    )
    parser.add_argument(
        "--backbone",
        metavar="TIMM_NAME",
        help="for configs/custom: replace MLT with this pretrained timm model",
    )
    parser.add_argument(
        "--pretrained",
        metavar="FILE|distill|none",
        help="load the backbone's weights from this checkpoint, work directory or hf-hub:OWNER/NAME, distill "
        "them on the training images first, or initialize them randomly",
    )
    parser.add_argument(
        "--partial-load",
        action="store_true",
        help="load only the pretrained tensors that match the backbone, and list the layers that stay random",
    )
    parser.add_argument(
        "--unlabeled", metavar="DIR", help="with --pretrained distill: also distill on the images in DIR"
    )
    parser.add_argument(
        "--distill-steps",
        type=parse_positive_integer,
        metavar="N",
        help="with --pretrained distill: distill for N steps",
    )
    parser.add_argument(
        "--teacher",
        metavar="NAME|DIR",
        help="distill from this timm or Hugging Face model: its features in configs/distill, else its logits",
    )
    parser.add_argument("--teacher-weights", metavar="FILE", help="replace the teacher's pretrained weights")
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="FILE",
        help="resume from FILE, or from the last checkpoint in the work directory if there is one",
    )
    parser.add_argument(
        "--accumulate",
        type=parse_positive_integer,
        metavar="N",
        help="accumulate gradients over N micro-batches; the total batch size is unchanged",
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="keep the config's per-GPU batch size, and scale the learning rate with the total batch size",
    )
    parser.add_argument("--no-validate", action="store_true", help="do not evaluate during training")
    parser.add_argument(
        "--smoke-test",
        action="store_true",
        help="run a few small iterations, a validation and a checkpoint, in WORK_DIR/smoke-test",
    )
    return parser.parse_intermixed_args(argv)
