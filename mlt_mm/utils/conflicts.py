"""The options of test that exclude each other. Both its parser and `TestOptions` check them."""

import os
from pathlib import Path
from typing import Any

from .choices import CONFIG_SUFFIXES, PICKLE_SUFFIXES


def get_label_map_directory(out: str | os.PathLike[str] | None) -> Path | None:
    """Return `out`, the value of --out, unless it names a pickle file."""
    return Path(out).expanduser() if out and Path(out).suffix not in PICKLE_SUFFIXES else None


def find_test_conflict(options: Any, config_name: str) -> str | None:
    """Return the error message for `options`, which has the attributes of `TestOptions`."""
    is_path = isinstance(options.config, str | os.PathLike)
    if options.checkpoint is None and (not is_path or Path(options.config).suffix in CONFIG_SUFFIXES):
        return f"{config_name} is a config, so a checkpoint or a work directory must follow it"
    if options.split and options.submit:
        return "--submit selects the test set of the evaluation server, so it takes no --split"
    if directory := get_label_map_directory(options.out):
        if options.submit:
            return f"with --submit, --out takes only a .pkl file; got {directory}"
        if options.show_dir and directory.resolve() == Path(options.show_dir).expanduser().resolve():
            return "--out and --show-dir write files of the same names, so they need different directories"
    return None
