"""Run a script that mmpretrain, mmdet or mmseg ships, with MLT registered. Without SCRIPT, list them."""

import argparse
from collections.abc import Sequence

from ..utils.choices import TOOLBOXES
from ..utils.errors import UsageError
from ..utils.toolbox_scripts import find_script, find_script_directory, list_scripts


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [-h] TOOLBOX [SCRIPT [ARG ...]]")
    parser.add_argument("toolbox", choices=TOOLBOXES, metavar="TOOLBOX", help=", ".join(TOOLBOXES))
    parser.add_argument(
        "script", nargs="?", metavar="SCRIPT", help="such as get_flops, or analysis_tools/get_flops.py"
    )
    parser.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        metavar="ARG",
        help="the script's arguments, such as --help; the first may be the name of a shipped config",
    ).required = False  # otherwise argparse reports it as missing, along with TOOLBOX
    # torch.distributed.launch inserts this option before TOOLBOX. It also sets LOCAL_RANK, for the script.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    try:
        if args.script is not None:
            args.script = find_script(args.toolbox, args.script)
            return args
        if set(args.arguments) - {"-h", "--help"}:
            parser.error(f"SCRIPT must come before {args.arguments[0]}")
        if args.arguments:
            parser.print_help()
        else:
            print(*list_scripts(find_script_directory(args.toolbox)), sep="\n")
    except UsageError as error:
        parser.error(str(error))
    parser.exit()
