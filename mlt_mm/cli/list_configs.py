"""The list_configs command."""

from collections.abc import Sequence

from ..config.shipped import config_path, list_config_names
from ..parsers.list_configs import parse_args


def main(argv: Sequence[str] | None = None) -> None:
    show_paths = parse_args(argv).paths
    for name in list_config_names():
        print(config_path(name) if show_paths else name)
