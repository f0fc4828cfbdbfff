"""What mmengine's checkpoint loader does with a path, for the toolboxes' own tools and inferencers."""

from collections.abc import Callable
from typing import Any

from .format import get_meta
from .hub import locate_weights
from .integrity import verify_checksums
from .published import SAFETENSORS_SUFFIX
from .reading import read_checkpoint


def load_for_toolbox(source: str, load_pickle: Callable[[], Any]) -> Any:
    """Return published weights as a checkpoint. For other files, verify them and call `load_pickle`."""
    file = locate_weights(source)
    if file.is_file() and file.suffix == SAFETENSORS_SUFFIX:
        checkpoint = read_checkpoint(file)
        if not (meta := get_meta(checkpoint)):
            return checkpoint
        # Inferencers execute `meta["cfg"]` if they get no config, and `Runner.resume` executes "config".
        return {
            **checkpoint,
            "meta": {"dataset_meta": meta["dataset_meta"]} if "dataset_meta" in meta else {},
        }
    if file.is_file():
        verify_checksums(file, source)
    return load_pickle()
