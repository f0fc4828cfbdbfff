"""The size limit of annotation files, which are parsed in memory."""

import os
from pathlib import Path

from ...utils.errors import UsageError

DEFAULT_LIMIT_GB = 2.0  # COCO's train2017 is 0.45 GB, and LVIS's training file 1.1 GB
LIMIT_VARIABLE = "MLT_MAX_ANNOTATION_GB"
_BYTES_PER_GB = 10**9


def check_annotation_size(path: str | Path) -> None:
    """Raise if `path` exceeds the limit. A missing or remote file is left to its reader."""
    try:
        size_gb = Path(path).stat().st_size / _BYTES_PER_GB
    except OSError:
        return
    if size_gb > (limit_gb := _read_limit_gb()):
        raise UsageError(
            f"{path} is too large: {size_gb:,.2f} GB, and the limit for an annotation file is {limit_gb:g} "
            "GB, because parsing it takes several times its size in memory. Check that it is the right "
            f"file, split it, or raise the limit with the environment variable {LIMIT_VARIABLE}."
        )


def _read_limit_gb() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    try:
        return float(text)
    except ValueError as error:
        raise UsageError(f"{LIMIT_VARIABLE} must be a number of gigabytes; got {text!r}.") from error
