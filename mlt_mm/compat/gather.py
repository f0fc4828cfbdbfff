"""Gathers evaluation results over the network, so that the ranks need no shared file system.

Needed by: mmengine 0.10, whose ranks exchange their results as files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any
from unittest.mock import patch

import torch
from mmengine.dist import all_reduce, get_dist_info
from mmengine.evaluator.metric import _to_cpu

# NCCL passes each message through rank 0's GPU, whose memory cannot hold a validation set's label maps.
_RESULTS_PER_MESSAGE = 16


@contextmanager
def use_network_gather() -> Iterator[None]:
    # Every metric of every toolbox calls this function.
    with patch("mmengine.dist.dist.collect_results_cpu", _gather_results):
        yield


def _gather_results(local_results: list[Any], size: int, tmpdir: str | None = None) -> list[Any] | None:
    """On rank 0, return the first `size` results in dataset order, which omits the sampler's padding."""
    rank, world_size = get_dist_info()
    if world_size == 1:
        return local_results[:size]
    max_result_count = torch.tensor(len(local_results))
    all_reduce(max_result_count, op="max")
    results = []
    for start in range(0, int(max_result_count), _RESULTS_PER_MESSAGE):
        parts: list[Any] = [()] * world_size
        message = _to_cpu(local_results[start : start + _RESULTS_PER_MESSAGE])
        torch.distributed.gather_object(message, parts if rank == 0 else None)
        results += [result for row in zip_longest(*parts) for result in row if result is not None]
    return results[:size] if rank == 0 else None
