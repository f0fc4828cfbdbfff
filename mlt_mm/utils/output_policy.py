"""The rule that every command applies to its output files, before it starts its work.

An output never replaces an input, and replaces another existing file only with `--overwrite`. Outputs are
written by renaming (atomic.py), so a link is replaced and its target stays unchanged.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .atomic import write_atomically
from .errors import UsageError


def check_outputs(outputs: Iterable[Path], inputs: Iterable[str | Path], overwrite: bool) -> None:
    """Raise a UsageError unless the policy allows writing all of `outputs`.

    Args:
        outputs: The files that the command will write.
        inputs: The files that it reads. They are iterated only if an output exists.
        overwrite: The value of `--overwrite`.
    """
    outputs = list(outputs)
    for directory in dict.fromkeys(output.parent for output in outputs):
        check_directory_is_writable(directory)
    existing = [output for output in outputs if os.path.lexists(output)]
    for output in existing:
        if output.exists() and not output.is_file():
            raise UsageError(f"{output} exists and is not a regular file. Choose another output path.")
    if conflict := find_same_file(existing, inputs):
        output, source = conflict
        alias = "" if str(output) == str(source) else f" (the same file as {source})"
        raise UsageError(
            f"{output} is an input{alias}, and inputs are never overwritten. Choose another output path."
        )
    if not overwrite and (protected := [output for output in existing if not is_tracked_output(output)]):
        others = f", and so do {len(protected) - 1} other output files" if len(protected) > 1 else ""
        raise UsageError(
            f"{protected[0]} already exists{others}. Choose another output path, or pass --overwrite."
        )


def check_outside_datasets(outputs: Iterable[Path], dataset_directories: Iterable[Path]) -> None:
    """Raise if an output is in one of `dataset_directories`, where it would be read as a sample or mask."""
    protected = {_get_file_id(directory): directory for directory in dataset_directories}
    protected.pop(None, None)
    for directory in dict.fromkeys(output.parent for output in outputs):
        # Unresolved and resolved: either the dataset or the output path may contain a link.
        for path in (Path(os.path.abspath(directory)), directory.resolve()):  # noqa: PTH100
            for ancestor in (path, *path.parents):
                if source := protected.get(_get_file_id(ancestor)):
                    raise UsageError(
                        f"The output directory {directory} is in the input directory {source}, and inputs "
                        "are never overwritten or extended. Choose a directory outside the dataset."
                    )


def check_directory_is_writable(directory: Path) -> None:
    """Raise unless files can be created in `directory`. It need not exist, and is not created."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise UsageError(
            f"{directory} cannot be written to: {error.strerror}. Choose another output path."
        ) from error


def find_same_file(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> tuple[Path, str | Path] | None:
    """Return an output and an input that are one file, by path, symbolic link or hard link."""
    outputs_by_id = {_get_file_id(output): output for output in outputs}
    outputs_by_id.pop(None, None)
    for source in inputs if outputs_by_id else ():
        if output := outputs_by_id.get(_get_file_id(source)):
            return output, source
    return None


def write_tracked_output(target: Path, content: bytes) -> None:
    """Write a file whose name the user did not choose, such as the config in a work directory.

    Its hash is stored beside it. A later run replaces it without `--overwrite` unless it was modified.
    """
    # The hash of the previous content stays valid in case the process is killed between the two writes.
    contents = [content, target.read_bytes()] if is_tracked_output(target) else [content]
    write_atomically(_get_hash_path(target), "".join(f"{_compute_hash(item)}\n" for item in contents))
    write_atomically(target, content)


def is_tracked_output(path: Path) -> bool:
    """Whether `path` still has the content that `write_tracked_output` gave it."""
    with suppress(OSError):
        hashes = _get_hash_path(path).read_text().split()
        return not path.is_symlink() and _compute_hash(path.read_bytes()) in hashes
    return False


def _get_hash_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _get_file_id(path: str | Path) -> tuple[int, int] | None:
    try:
        status = Path(path).expanduser().stat()
    except (OSError, ValueError, RuntimeError):  # missing, or not a local path at all
        return None
    return status.st_dev, status.st_ino
