"""A hook that broadcasts normalization statistics before validation."""

from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn


class BroadcastStatisticsHook(Hook):
    """Validates with rank 0's BatchNorm statistics on every rank, as the checkpoint stores those."""

    priority = "LOW"  # after EMA has swapped in the averaged weights

    def before_val_epoch(self, runner: Runner) -> None:
        for module in runner.model.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                for statistic in module.buffers():
                    broadcast(statistic)
