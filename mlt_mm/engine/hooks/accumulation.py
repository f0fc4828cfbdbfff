"""Gradient accumulation inside one iteration.

With mmengine's `accumulative_counts`, each micro-batch is an iteration, so every interval in every scheduler
and hook would need rescaling. Here an iteration stays one optimizer step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner


@dataclass(frozen=True)
class MicroBatchCollator:
    """Splits the samples of one iteration into `accumulation_steps` micro-batches of equal size."""

    collate: Callable[[list[Any]], Any]
    accumulation_steps: int

    def __call__(self, samples: list[Any]) -> list[Any]:
        # An epoch's last batch may be short. Pad it with repeated samples, as the distributed sampler does.
        size = -(-len(samples) // self.accumulation_steps)
        repeated_samples = cycle(samples)
        return [self.collate(list(islice(repeated_samples, size))) for _ in range(self.accumulation_steps)]


class AccumulationHook(Hook):
    """Makes `train_step` accept the list of micro-batches from `MicroBatchCollator`."""

    def __init__(self, accumulation_steps: int) -> None:
        self.accumulation_steps = accumulation_steps

    def before_train(self, runner: Runner) -> None:
        # This cannot be earlier: the Runner has just set the wrapper's counts from the loop's iterations.
        runner.optim_wrapper._accumulative_counts = self.accumulation_steps
        runner.optim_wrapper.initialize_count_status(
            runner.model, runner.iter * self.accumulation_steps, runner.max_iters * self.accumulation_steps
        )
        train_micro_batch = runner.model.train_step

        def train_step(micro_batches: list[Any], optim_wrapper: OptimWrapper) -> dict[str, Any]:
            logs = [
                train_micro_batch(micro_batch, optim_wrapper=optim_wrapper) for micro_batch in micro_batches
            ]
            return {key: sum(log.get(key, 0) for log in logs) / len(logs) for key in logs[0]}

        runner.model.train_step = train_step
