"""Wraps mmengine's loader for checkpoint sources that are not URLs.

Needed by: every version of mmengine and torch, because neither verifies a checkpoint's checksums, reads the
header of a .safetensors file, or opens a directory or an `hf-hub:` name.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from mmengine.runner.checkpoint import CheckpointLoader

# Takes a source, and a function that loads it with mmengine's own loader. Returns the checkpoint.
PathLoader = Callable[[str, Callable[[], Any]], Any]


def install_loader(load: PathLoader) -> None:
    load_local_file = CheckpointLoader._get_checkpoint_loader("")

    @wraps(load_local_file)  # mmengine logs the function's name
    def load_path(filename: str, *args: Any, **kwargs: Any) -> Any:
        return load(filename, partial(load_local_file, filename, *args, **kwargs))

    CheckpointLoader.register_scheme("", load_path, force=True)
