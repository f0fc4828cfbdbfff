"""mmengine's EarlyStoppingHook, with a state that survives --resume."""

from typing import Any

from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import Runner

HISTORY_PREFIX = "early_stopping/"  # of the keys in the message hub, which checkpoints store


class ResumableEarlyStoppingHook(EarlyStoppingHook):
    """Stores the monitored scores and replays them, so that a changed `patience` takes effect too."""

    priority = "NORMAL"  # before the checkpoint hook, which saves the new score

    def before_train(self, runner: Runner) -> None:
        for score in runner.message_hub.get_info(HISTORY_PREFIX + self.monitor, []):
            super().after_val_epoch(runner, {self.monitor: score})
        if runner.train_loop.stop_training:
            runner.logger.info("This run had already stopped early, so training does not continue.")

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any]) -> None:
        super().after_val_epoch(runner, metrics)
        if self.monitor in metrics:
            key = HISTORY_PREFIX + self.monitor
            history = runner.message_hub.get_info(key, [])
            runner.message_hub.update_info(key, [*history, float(metrics[self.monitor])])
