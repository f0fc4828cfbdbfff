"""The publish command."""

import shlex
from collections.abc import Sequence

from ..apis.publish import publish
from ..config.loading import read_config
from ..parsers.publish import parse_args
from .error_handling import handle_errors


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    config = read_config(args.config)[0].to_dict() if args.config else None
    result = publish(
        args.checkpoint,
        args.name,
        backbone=args.backbone,
        variant=args.weights,
        config=config,
        hub=args.hub,
        repository=args.repository,
        license=args.license,
        overwrite=args.overwrite,
        other_inputs=[args.config] if args.config else [],
    )
    print(f"{result.tensor_count} tensors from {result.origin}")
    print(f"Weights: {result.weights}\nConfig:  {result.config}\nSHA-256: {result.sha256}")
    if result.card:
        upload = shlex.join(["hf", "upload", args.repository or "OWNER/NAME", str(args.name), "."])
        print(f"Card:    {result.card}\nReview the card, and then upload the directory: {upload}")
