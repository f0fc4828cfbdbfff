"""Atomic file writes: a reader sees the previous content or the complete new content."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UsageError

PARTIAL_PATTERN = ".*.mlt-partial"


@contextmanager
def replace_atomically(target: Path, *, fsync: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which then replaces `target`.

    `fsync=False` is for numerous files that can be computed again, such as one prediction for each image.
    """
    # Unique, because two ranks may write one target.
    temporary_path = target.with_name(PARTIAL_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            if fsync:  # otherwise a power failure could leave the new name on an empty file
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"{target} could not be written: {error.strerror or error}. Existing files are unchanged. "
            "Free some space or repair the directory, and run again (if training, with --resume)."
        ) from error


def write_atomically(target: Path, content: str | bytes, *, fsync: bool = True) -> None:
    with replace_atomically(target, fsync=fsync) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
