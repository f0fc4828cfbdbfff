"""A hook that pauses a training job until Slurm signals it."""

import time
from pathlib import Path

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mlt_mm.engine.hooks.preemption import PreemptionHook


@HOOKS.register_module()
class WaitForSignalHook(Hook):
    """Blocks a new run in `iteration` until its rank is signalled, after creating the file waiting.RANK."""

    def __init__(self, iteration):
        self.iteration = iteration

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == self.iteration:
            (preemption_hook,) = (hook for hook in runner.hooks if isinstance(hook, PreemptionHook))
            Path(f"waiting.{runner.rank}").touch()
            while preemption_hook.signal is None:
                time.sleep(0.05)
