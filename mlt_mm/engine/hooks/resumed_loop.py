"""A hook that adapts mmengine's training loops to `ResumableBatchSampler`."""

from collections.abc import Iterator
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner


class ResumedLoopHook(Hook):
    """Stops mmengine's loops from skipping batches, as the sampler already starts at the resumed step."""

    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        if isinstance(loop, IterBasedTrainLoop):
            loop.dataloader_iterator = _PreAdvancedIterator(loop.dataloader_iterator, loop.iter)
        elif isinstance(loop, EpochBasedTrainLoop):
            # This loop numbers batches from 0, even when it resumes in the middle of an epoch.
            run_iter, epoch_length = loop.run_iter, len(loop.dataloader)
            loop.run_iter = lambda _, batch: run_iter(loop.iter % epoch_length, batch)


class _PreAdvancedIterator:
    """Returns None for the first `skip_count` items, which the loop discards, instead of loading them."""

    def __init__(self, batches: Iterator[Any], skip_count: int) -> None:
        self.batches = batches
        self.skip_count = skip_count

    def __next__(self) -> Any:
        if self.skip_count:
            self.skip_count -= 1
            return None
        return next(self.batches)

    def skip_iter(self, iterations: int) -> None:
        """Discard `iterations` items. The onedl fork's loop calls this instead of `next`."""
        self.skip_count -= iterations
