"""A hook that runs the validation that an interrupted job did not finish."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from ...utils.dist import run_on_rank_zero
from ..work_dir import LAST_VALIDATION_FILENAME


class MissedValidationHook(Hook):
    """Runs the validation that was due when the checkpoint was saved, if it never finished."""

    priority = "LOWEST"  # after the other hooks have initialized

    def __init__(self, source: str) -> None:
        self.marker_path = Path(source).expanduser().with_name(LAST_VALIDATION_FILENAME)

    def before_train(self, runner: Runner) -> None:
        if runner.val_loop is None or not _is_validation_due(runner.train_loop):
            return
        validated_iteration = run_on_rank_zero(
            lambda: int(self.marker_path.read_text()) if self.marker_path.is_file() else 0
        )
        if max(validated_iteration, runner.message_hub.get_info(LAST_VALIDATION_FILENAME, 0)) < runner.iter:
            runner.val_loop.run()


def _is_validation_due(loop: Any) -> bool:
    if isinstance(loop, IterBasedTrainLoop):
        progress, end = loop.iter, loop.max_iters
    elif isinstance(loop, EpochBasedTrainLoop) and loop.iter == loop.epoch * len(loop.dataloader):
        progress, end = loop.epoch, loop.max_epochs
    else:
        return False
    loop._decide_current_val_interval()
    return progress >= loop.val_begin and (progress % loop.val_interval == 0 or progress == end)
