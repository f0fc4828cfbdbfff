"""Selection of the checkpoint that a directory or an `hf-hub:` name stands for."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from ..utils.errors import UsageError
from .hub import WEIGHTS_FILENAME, is_hub_source, locate_weights, pin_revision
from .reading import is_remote, read_checkpoint

LAST_CHECKPOINT_FILENAME = "last_checkpoint"
RESUME_FILENAME = "resume.pth"  # the training state between two scheduled checkpoints
_BEST_PREFIX = "best_"
_SCHEDULED_FILENAME = re.compile(r"(?:epoch|iter)_(\d+)\.pth")


def resolve_checkpoint(source: str | os.PathLike[str]) -> str:
    """Return the best checkpoint of the work directory `source`, or its last one if it has no best.

    For a published directory, return its weights file, and for an `hf-hub:` name, the name with its commit.
    A selection is reported on stderr. Any other `source` is returned unchanged.
    """
    source = os.fspath(source)
    if is_hub_source(source):
        if (pinned_source := pin_revision(source)) != source:
            print(f"Using {pinned_source}", file=sys.stderr, flush=True)
        return pinned_source
    if not is_work_dir(source):
        return str(locate_weights(source)) if _is_directory(source) else source
    directory = Path(source).expanduser()
    last = _find_last_checkpoint(directory)
    best = _find_best_checkpoint(directory, last)
    if not (checkpoint := best or last):
        raise UsageError(
            f"{source} contains no checkpoint of a training run. Pass the --work-dir of a run that has "
            "saved one, or a checkpoint file."
        )
    print(f"Using the {'best' if best else 'last'} checkpoint, {checkpoint}", file=sys.stderr, flush=True)
    return str(checkpoint)


def is_work_dir(source: str) -> bool:
    """Return whether `source` is a local directory, other than one of published weights."""
    if not _is_directory(source):
        return False
    directory = Path(source).expanduser()
    return (directory / LAST_CHECKPOINT_FILENAME).is_file() or not (directory / WEIGHTS_FILENAME).is_file()


def _is_directory(source: str) -> bool:
    """Return whether `source` is a local directory. `Path` would read an empty string as ".", too."""
    return bool(source) and not is_remote(source) and Path(source).expanduser().is_dir()


def _find_last_checkpoint(directory: Path) -> Path | None:
    """Return the file that `last_checkpoint` names, or else the latest by name. Copies lose their times."""
    pointer = directory / LAST_CHECKPOINT_FILENAME
    recorded = os.fsdecode(pointer.read_bytes()).strip() if pointer.is_file() else ""
    # The recorded path is absolute, so it names another run's file after the directory is moved or copied.
    files = {file.name: file for file in directory.iterdir() if file.is_file()}
    steps = {int(match[1]): name for name in sorted(files) if (match := _SCHEDULED_FILENAME.fullmatch(name))}
    names = [Path(recorded).name, RESUME_FILENAME, steps.get(max(steps, default=0), "")]
    return next((files[name] for name in names if name in files), None)


def _find_best_checkpoint(directory: Path, last: Path | None) -> Path | None:
    """Return the best checkpoint by the first `save_best` key.

    File names do not determine it: a resumed run keeps the best checkpoint of an earlier metric.
    """
    files = {file.name: file for file in sorted(directory.glob(f"{_BEST_PREFIX}*.pth")) if file.is_file()}
    if files and last and (names := _read_best_names(last)) is not None:
        return files.get(names[0]) if names else None
    if len(files) > 1:
        raise UsageError(
            f"{directory} has several best checkpoints, and no last checkpoint that records the current "
            f"one. Pass one of the files: {', '.join(files)}."
        )
    return next(iter(files.values()), None)


def _read_best_names(checkpoint_path: Path) -> list[str] | None:
    """Return the best files that a checkpoint records, in `save_best` order, or None if it has no record."""
    match read_checkpoint(checkpoint_path):
        case {"message_hub": {"runtime_info": Mapping() as state}}:
            return [Path(str(path)).name for key, path in state.items() if "best_ckpt" in str(key) and path]
    return None
