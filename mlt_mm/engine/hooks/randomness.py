"""Seeding that depends only on the run's seed and the step, so that a resumed run is reproducible."""

import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner


def reseed(*key: int) -> int:
    """Seed Python's, NumPy's and torch's CPU generators from `key`, and return a seed for the GPU's."""
    seeds = np.random.SeedSequence(key).generate_state(4).tolist()
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.default_generator.manual_seed(seeds[2])
    return seeds[3]


@dataclass(frozen=True)
class SeededBatch:
    """The indices of one batch. Iterating over them seeds the process that loads the batch."""

    indices: list[Any]
    key: tuple[int, ...]

    def __iter__(self) -> Iterator[Any]:
        reseed(*self.key)
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


class RandomnessHook(Hook):
    """Seeds the model's random generators at each step, and supports deterministic mode on a GPU."""

    priority = "HIGHEST"

    def before_run(self, runner: Runner) -> None:
        if runner.deterministic:  # cuBLAS needs this variable in deterministic mode
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        # As in mmengine, the ranks use the same seed unless `diff_rank_seed` is set.
        seed = reseed(runner.seed, runner.iter)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)

    def _before_epoch(self, runner: Runner, mode: str = "train") -> None:
        # mIoU counts pixels with `histc`, which deterministic mode rejects on a GPU.
        if runner.deterministic and mode != "train":
            torch.use_deterministic_algorithms(True, warn_only=True)

    def _after_epoch(self, runner: Runner, mode: str = "train") -> None:
        if runner.deterministic:
            torch.use_deterministic_algorithms(True)
