"""An optional cache of decoded images on disk, in the directory that MLT_IMAGE_CACHE names."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...utils.atomic import replace_atomically
from ...utils.errors import UsageError

CACHE_VARIABLE = "MLT_IMAGE_CACHE"
RESERVED_BYTES = 10 * 2**30  # of free disk space, which the job may need for its checkpoints


def decode_with_cache(content: bytes, decode: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `decode()`, the pixels of the file `content`. The key is the content, so no entry is stale."""
    if not (directory := os.environ.get(CACHE_VARIABLE)):
        return decode()
    path = Path(directory, f"{hashlib.sha256(content).hexdigest()}.npy").expanduser()
    with suppress(OSError, ValueError, EOFError):  # a missing or truncated entry is written again
        return np.load(path)
    pixels = decode()
    try:
        _write_entry(path, pixels)
    except (OSError, UsageError) as error:  # the job is correct without the cache
        reason = getattr(error.__cause__ or error, "strerror", None) or error
        warnings.warn(f"{CACHE_VARIABLE}={directory} stores no new images: {reason}.", stacklevel=1)
    return pixels


def _write_entry(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(path.parent).free < RESERVED_BYTES + pixels.nbytes:
        raise OSError(f"less than {RESERVED_BYTES / 2**30:.0f} GiB of its disk would remain free")
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, pixels)
