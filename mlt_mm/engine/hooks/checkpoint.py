"""A CheckpointHook that leaves a valid checkpoint even if the job is killed during a save."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook, EarlyStoppingHook
from mmengine.runner import Runner

from ...utils.atomic import write_atomically
from ..work_dir import LAST_CHECKPOINT_FILENAME, LAST_VALIDATION_FILENAME, RESUME_FILENAME
from .divergence import check_weights_are_finite, is_diverging


class BestCheckpoint(NamedTuple):
    path: str
    metric: str
    score: float


def get_best_checkpoint(runner: Runner) -> BestCheckpoint | None:
    """Return the best checkpoint of `runner` by the first metric in `save_best`, if it has one."""
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook) and hook.save_best:
            metric, *others = hook.key_indicators
            suffix = f"_{metric}" if others else ""
            path, score = (runner.message_hub.get_info(f"best_{key}{suffix}") for key in ("ckpt", "score"))
            if path and score is not None:
                return BestCheckpoint(path, metric, float(score))
    return None


class SafeCheckpointHook(CheckpointHook):
    """Writes the new file, then updates `last_checkpoint`, and only then deletes the replaced files.

    mmengine deletes first, so a failed save can leave no checkpoint. Between scheduled checkpoints,
    `save_resume_checkpoint` writes the state to one file, which the next scheduled checkpoint replaces.
    """

    file_backend: Any
    last_ckpt: Any

    def before_train(self, runner: Runner) -> None:
        hub = runner.message_hub
        # These entries name files to delete, and may come from another directory's checkpoint.
        best_names = {
            key: Path(str(file)).name for key, file in hub.runtime_info.items() if "best_ckpt" in key
        }
        hub.update_info("keep_ckpt_ids", [int(step) for step in hub.get_info("keep_ckpt_ids", [])])
        super().before_train(runner)
        for key, name in best_names.items():
            hub.update_info(key, self._get_path(name) if name.startswith("best_") else None)
        if self.save_best:
            self.best_ckpt_path = hub.get_info("best_ckpt")
            self.best_ckpt_path_dict = {key: hub.get_info(f"best_ckpt_{key}") for key in self.key_indicators}
        self.saved_at = (runner.epoch, runner.iter)
        scheduled_name = self.filename_tmpl.format(runner.epoch if self.by_epoch else runner.iter)
        self.saved_name = (
            scheduled_name if Path(hub.get_info("last_ckpt", "")).name == scheduled_name else RESUME_FILENAME
        )

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if not hasattr(self, "saved_at") or is_diverging(runner):  # nothing is saved outside training
            return
        runner.message_hub.update_info(LAST_VALIDATION_FILENAME, runner.iter)
        previous_best_scores = self._get_best_scores(runner)
        with self._defer_deletions():
            # With `last_ckpt` set, mmengine rewrites that checkpoint, but after a resume it is not set.
            last_checkpoint, self.last_ckpt = self.last_ckpt, None
            try:
                super().after_val_epoch(runner, metrics)
            finally:
                self.last_ckpt = last_checkpoint
            if self._get_best_scores(runner) != previous_best_scores or _has_score_dependent_state(runner):
                self._save(runner, self.saved_name, runner.epoch, runner.iter)
        if is_main_process():
            write_atomically(Path(runner.work_dir, LAST_VALIDATION_FILENAME), str(runner.iter))

    def save_resume_checkpoint(self, runner: Runner, epoch: int, iteration: int) -> None:
        """Save the training state to `resume.pth`, unless it is already saved or the run is diverging."""
        if self.saved_at != (epoch, iteration) and not is_diverging(runner):
            self._save(runner, RESUME_FILENAME, epoch, iteration)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, int]) -> None:
        if is_diverging(runner):
            runner.logger.warning("This checkpoint is skipped, because the last steps were not finite.")
            return
        with self._defer_deletions():
            if self.max_keep_ckpts > 0 and step not in self.keep_ckpt_ids:
                if len(self.keep_ckpt_ids) == self.max_keep_ckpts:
                    self.file_backend.remove(self._get_path(self.filename_tmpl.format(self.keep_ckpt_ids[0])))
                self.keep_ckpt_ids.append(step)
                runner.message_hub.update_info("keep_ckpt_ids", list(self.keep_ckpt_ids))
            self.file_backend.remove(self._get_path(RESUME_FILENAME))
            self._save(runner, self.filename_tmpl.format(step), meta["epoch"], meta["iter"])

    def _save(self, runner: Runner, name: str, epoch: int, iteration: int) -> None:
        check_weights_are_finite(runner)
        self.last_ckpt = self._get_path(name)
        runner.message_hub.update_info("last_ckpt", self.last_ckpt)
        runner.save_checkpoint(
            self.out_dir,
            name,
            self.file_client_args,
            save_optimizer=self.save_optimizer or name == RESUME_FILENAME,
            save_param_scheduler=self.save_param_scheduler or name == RESUME_FILENAME,
            **{**self.args, "meta": {"epoch": epoch, "iter": iteration}},
            backend_args=self.backend_args,
        )
        if is_main_process():
            write_atomically(Path(runner.work_dir, LAST_CHECKPOINT_FILENAME), self.last_ckpt)
        self.saved_at, self.saved_name = (epoch, iteration), name

    @contextmanager
    def _defer_deletions(self) -> Iterator[None]:
        """Postpone the deletions of `self.file_backend` until the body has finished without an error."""
        deferring_backend = self.file_backend = _DeferredRemovalBackend(self.file_backend)
        try:
            yield
        finally:
            self.file_backend = deferring_backend.backend
        for path in deferring_backend.pending_removals if is_main_process() else ():
            if path not in self._list_best_paths() and self.file_backend.isfile(path):
                self.file_backend.remove(path)

    def _list_best_paths(self) -> list[str | None]:
        """Return the current best checkpoints. A run resumed from an earlier step may reuse an old name."""
        return [self.best_ckpt_path, *self.best_ckpt_path_dict.values()] if self.save_best else []

    def _get_best_scores(self, runner: Runner) -> dict[str, Any]:
        return {key: value for key, value in runner.message_hub.runtime_info.items() if "best_score" in key}

    def _get_path(self, name: str) -> str:
        return self.file_backend.join_path(self.out_dir, name)


class _DeferredRemovalBackend:
    """Wraps a file backend. `remove` records the path instead of deleting the file."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.pending_removals: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def remove(self, path: str) -> None:
        self.pending_removals.append(path)


def _has_score_dependent_state(runner: Runner) -> bool:
    """Return whether early stopping or a scheduler has state that validation scores change."""
    schedulers = runner.param_schedulers if isinstance(runner.param_schedulers, list) else []
    has_early_stopping = any(isinstance(hook, EarlyStoppingHook) for hook in runner.hooks)
    return has_early_stopping or any(getattr(scheduler, "need_val_args", False) for scheduler in schedulers)
