"""A hook that implements --overwrite for training."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..work_dir import delete_checkpoints, write_config_copy


class ReplacePreviousRunHook(Hook):
    """Deletes the previous run after the first step, so that a run that cannot start deletes nothing."""

    priority = "HIGHEST"  # before any checkpoint is saved
    has_replaced = False

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if not self.has_replaced:
            self.has_replaced = True
            delete_checkpoints(runner.cfg)
            write_config_copy(runner.cfg)
