"""A batch sampler that can start at any step without loading the earlier batches."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from mmengine.dist import get_rank
from torch.utils.data import BatchSampler

from ..utils.errors import UsageError
from .hooks.randomness import SeededBatch

_DATA_STREAM = 1  # separates the data seeds from the model's, whose keys are shorter


class ResumableBatchSampler:
    """Wraps the batch sampler `batches`. The first iterator starts at the step `start`.

    With `current_epoch`, an iterator yields one epoch. Without it, the iterator is infinite, as
    iteration-based loops expect.
    """

    def __init__(
        self, batches: BatchSampler, seed: int, start: int, current_epoch: Callable[[], int] | None
    ) -> None:
        self.batches = batches
        self.seed = seed
        self.start = start
        self.current_epoch = current_epoch

    def __getattr__(self, name: str) -> Any:
        """Delegate to the wrapped sampler, as hooks read `sampler` and `batch_size`."""
        return getattr(object.__getattribute__(self, "batches"), name)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[SeededBatch]:
        start, self.start = self.start, 0
        first_step = self.current_epoch() * len(self) if self.current_epoch else 0
        batches = self.batches if self.current_epoch else self._iterate_infinitely()
        for step, indices in islice(enumerate(batches, first_step), max(start - first_step, 0), None):
            yield SeededBatch(indices, (self.seed, step, get_rank(), _DATA_STREAM))

    def _iterate_infinitely(self) -> Iterator[list[Any]]:
        if not len(self):
            raise UsageError("The training set yields no batch. Check the data and the dataset's filters.")
        for epoch in count():
            if hasattr(self.batches.sampler, "set_epoch"):
                self.batches.sampler.set_epoch(epoch)
            yield from self.batches
