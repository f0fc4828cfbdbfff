"""Listing, reading and hashing the files of a dataset."""

import hashlib
import os
import unicodedata
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine import fileio

from ..utils.errors import UsageError
from .validation.size_limit import check_annotation_size

# Includes formats that OpenCV may not decode, so that such files are reported instead of skipped.
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".gif", ".heic", ".heif", ".avif"),
)
# With `--data-root .`, training creates work_dirs among the class directories.
_SYSTEM_FILE_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "work_dirs")
_HASH_BLOCK_BYTES = 2**20


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden, or was created by an operating system or a tool."""
    return name.startswith(".") or name in _SYSTEM_FILE_NAMES


def list_subdirectories(directory: str | Path) -> list[str]:
    """Return the sorted names of the subdirectories of `directory`, without system ones and link cycles."""
    with os.scandir(directory) as entries:
        return sorted(
            entry.name
            for entry in entries
            if entry.is_dir() and not is_system_file(entry.name) and not _is_link_to_ancestor(entry.path)
        )


def list_files(directory: str | Path, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> list[str]:
    """Return the sorted paths of the files under `directory` that have one of `extensions`.

    The paths are relative strings, because creating a million `Path` objects takes seconds. Links to
    directories are followed, except those to an ancestor. Each directory is listed once, under its real path
    if that is inside `directory`.
    """
    files, visited, roots = [], set(), deque([Path(directory)])
    while roots:
        for parent, subdirectories, names in os.walk(roots.popleft(), onerror=_raise_if_unreadable):
            if (real_path := os.path.realpath(parent)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if not is_system_file(name))
            paths = (Path(parent, name) for name in subdirectories)
            roots += [path for path in paths if path.is_symlink() and not _is_link_to_ancestor(path)]
            prefix = f"{Path(parent).relative_to(directory)}/".removeprefix("./")
            files += [prefix + name for name in names if name.lower().endswith(extensions) and name[0] != "."]
    return sorted(files)


def _is_link_to_ancestor(path: str | Path) -> bool:
    """Return whether `path` links to a directory that contains one of its parents, which may be links too."""
    path = Path(os.path.abspath(path))  # noqa: PTH100
    return path.is_symlink() and any(
        parent.resolve().is_relative_to(path.resolve()) for parent in path.parents
    )


def _raise_if_unreadable(error: OSError) -> None:
    """Raise for a directory that `os.walk` would skip silently. Callers report a missing one themselves."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise UsageError(
            f"The directory {error.filename} cannot be read: {error.strerror}. Make it readable, or move it "
            "out of the dataset."
        ) from error


def normalize_unicode(name: str) -> str:
    """Return the NFC form of `name`, for comparisons. macOS stores é as e and a combining accent."""
    return unicodedata.normalize("NFC", name)


def read_bytes(path: str | Path, backend_args: dict[str, Any] | None = None) -> bytes:
    """Return the content of `path`. Raise UsageError if it is unreadable or empty."""
    try:
        content = fileio.get(path, backend_args=backend_args)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read: {error.strerror or error}. Restore it, or remove it from the dataset."
        ) from error
    if not content:
        raise UsageError(f"{path} is empty. Copy or download it again.")
    return content


def hash_file(path: str | Path) -> bytes:
    """Return the SHA-256 digest of the local file at `path`."""
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while block := file.read(_HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.digest()


def read_numbered_lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """Return the line number and the stripped text of each non-empty line of the UTF-8 file `path`."""
    check_annotation_size(path)
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 text, at line {line_number}. Save it as UTF-8.") from error
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text: it has NUL bytes. Save it as UTF-8.")
    return ((number, line) for number, line in enumerate(map(str.strip, text.splitlines()), 1) if line)


def read_lines(path: str | Path) -> list[str]:
    """Return the stripped, non-empty lines of the UTF-8 file `path`."""
    return [line for _, line in read_numbered_lines(path)]
