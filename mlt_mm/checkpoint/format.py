"""The format version of checkpoints. A file that records no version has version 0."""

from collections.abc import Mapping
from typing import Any

from ..utils.errors import UsageError

FORMAT_KEY = "mlt_format"
FORMAT_VERSION = 1


def get_meta(checkpoint: Any) -> Mapping[str, Any]:
    """Return the `meta` mapping of `checkpoint`, or an empty one."""
    meta = checkpoint.get("meta") if isinstance(checkpoint, Mapping) else None
    return meta if isinstance(meta, Mapping) else {}


def check_format(checkpoint: Any, source: str) -> None:
    """Raise UsageError if `checkpoint`, read from `source`, has an unsupported format version."""
    version = get_meta(checkpoint).get(FORMAT_KEY, 0)
    if version not in range(FORMAT_VERSION + 1):
        raise UsageError(
            f"{source} has format version {version!r}, and this mlt-mm reads up to {FORMAT_VERSION}. "
            "Upgrade mlt-mm."
        )
