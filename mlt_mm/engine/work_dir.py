"""The work directory: its checkpoints, its config copy, its lock and its overwrite protection."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mmengine.config import Config
from mmengine.fileio import dump

from ..checkpoint.reading import is_remote
from ..checkpoint.selection import LAST_CHECKPOINT_FILENAME, RESUME_FILENAME
from ..utils.atomic import PARTIAL_PATTERN
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from ..utils.locks import LockHeldError, lock_file
from ..utils.output_policy import check_outputs, find_same_file, is_tracked_output, write_tracked_output
from .run_outputs import list_config_files, list_input_files

LAST_VALIDATION_FILENAME = "last_validation"
LOCK_FILENAME = ".lock"
SMOKE_TEST_DIRECTORY = "smoke-test"


def find_last_checkpoint(cfg: Config) -> str | None:
    """Return the checkpoint that --resume continues from, or None if the run has none."""
    pointer = Path(cfg.work_dir, LAST_CHECKPOINT_FILENAME)
    recorded = pointer.read_text().strip() if pointer.is_file() else ""
    if is_remote(recorded):
        return recorded
    # The recorded path is absolute, so it names another run's file after the directory is moved or copied.
    file = _get_checkpoint_directory(cfg) / Path(recorded).name
    if file.is_file():
        return str(file)
    # The job was killed before it first wrote the pointer, or the file was deleted.
    resumable = [file for file in _list_checkpoints(cfg) if not file.name.startswith("best_")]
    if resumable:
        return str(max(resumable, key=os.path.getmtime))
    return str(file) if recorded else None


def check_training_outputs(cfg: Config, overwrite: bool) -> None:
    """Apply the output policy to the checkpoints and the config that training writes."""
    existing, directory = _list_checkpoints(cfg), _get_checkpoint_directory(cfg)
    if is_resuming_own_checkpoint(cfg):
        # A best checkpoint has no training state, and `check_resumable` says so.
        candidates = [
            Path(find_last_checkpoint(cfg) or ""),
            *(f for f in existing if f.name.startswith("best_")),
        ]
        if existing and not overwrite and not find_same_file(candidates, [cfg.load_from]):
            raise UsageError(
                f"{cfg.load_from} is not the last checkpoint in {directory}, and this run would replace the "
                "later ones. To keep them, pass another --work-dir; to replace them, pass --overwrite."
            )
        return
    if existing and not overwrite:
        raise UsageError(
            f"{directory} contains another run's checkpoints, such as {existing[0].name}. To continue that "
            "run, pass --resume without a file. To start a new run, pass another --work-dir, or "
            "--overwrite, which deletes them."
        )
    config_copy = get_config_copy_path(cfg)
    check_outputs([*existing, *filter(None, [config_copy])], list_input_files(cfg), overwrite)


def delete_checkpoints(cfg: Config) -> None:
    """Delete the previous run's checkpoints and progress files, which a later --resume would find."""
    progress_files = [
        Path(cfg.work_dir, name) for name in (LAST_CHECKPOINT_FILENAME, LAST_VALIDATION_FILENAME)
    ]
    for file in (*_list_checkpoints(cfg), *progress_files):
        file.unlink(missing_ok=True)


def get_config_copy_path(cfg: Config) -> Path | None:
    """Return the path of the config copy, or None if it is the config itself or one of its base configs."""
    path = Path(cfg.work_dir, Path(cfg.filename or "config.py").name)
    return None if find_same_file([path], list_config_files(cfg)) else path


def write_config_copy(cfg: Config) -> None:
    """Write `cfg` into the work directory without `resume`, so that the copy always starts a new run."""
    if path := get_config_copy_path(cfg):
        copy = Config({**dict(cfg.items()), "resume": False, "load_from": None}) if cfg.get("resume") else cfg
        text = copy.pretty_text if path.suffix == ".py" else dump(copy.to_dict(), file_format=path.suffix[1:])
        write_tracked_output(path, text.encode())


def update_config_copy(cfg: Config) -> None:
    """Write the config copy if it is missing or an earlier output. A resumed run keeps its first copy."""
    path = get_config_copy_path(cfg)
    if path and (
        not os.path.lexists(path) or (not is_resuming_own_checkpoint(cfg) and is_tracked_output(path))
    ):
        write_config_copy(cfg)


def is_resuming_own_checkpoint(cfg: Config) -> bool:
    """Return whether `cfg` resumes from a file in its own checkpoint directory."""
    if not cfg.get("resume"):
        return False
    source = Path(cfg.load_from or find_last_checkpoint(cfg) or "").expanduser()
    return _get_checkpoint_directory(cfg).resolve() in (source.parent.resolve(), source.resolve().parent)


@contextmanager
def lock_work_dir(cfg: Config) -> Iterator[None]:
    """Lock `cfg.work_dir` against other jobs, and delete the partial files of a killed job.

    The overwrite check is not enough, as a second job may start before the first has a checkpoint.
    """
    with ExitStack() as stack:

        def acquire_lock() -> None:
            try:
                stack.enter_context(lock_file(Path(cfg.work_dir, LOCK_FILENAME)))
            except LockHeldError as error:
                raise UsageError(
                    f"Another job is training in {cfg.work_dir} ({error.owner}). "
                    "Wait for it, stop it, or pass another --work-dir."
                ) from None
            except OSError as error:
                raise UsageError(
                    f"{Path(cfg.work_dir)} cannot be written to: {error.strerror}. Pass another --work-dir."
                ) from error
            for directory in {Path(cfg.work_dir), _get_checkpoint_directory(cfg)}:
                for partial_file in directory.glob(PARTIAL_PATTERN):
                    partial_file.unlink()
            if not cfg.resume:
                Path(cfg.work_dir, LAST_VALIDATION_FILENAME).unlink(missing_ok=True)

        run_on_rank_zero(acquire_lock)
        yield


def _get_checkpoint_hook_config(cfg: Config) -> dict:
    return (cfg.get("default_hooks") or {}).get("checkpoint") or {}


def _get_checkpoint_directory(cfg: Config) -> Path:
    """Return the checkpoint directory, by the same rule as mmengine's CheckpointHook."""
    out_dir, absolute = _get_checkpoint_hook_config(cfg).get("out_dir"), Path(cfg.work_dir).absolute()
    return Path(cfg.work_dir) if out_dir in (None, str(absolute)) else Path(out_dir, absolute.name)


def _list_checkpoints(cfg: Config) -> list[Path]:
    template = _get_checkpoint_hook_config(cfg).get("filename_tmpl") or RESUME_FILENAME
    template_pattern = r"\s*\d+".join(map(re.escape, re.split(r"{.*?}", template)))
    pattern = re.compile(
        rf"(best_(.*_)?)?((epoch|iter)_\d+\.pth|{template_pattern})|{re.escape(RESUME_FILENAME)}"
    )
    directory = _get_checkpoint_directory(cfg)
    files = directory.glob("*/" * template.count("/") + "*")
    return sorted(file for file in files if pattern.fullmatch(str(file.relative_to(directory))))
