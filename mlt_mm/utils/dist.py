"""Collective operations of a distributed job."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from mmengine.dist import (
    all_reduce,
    broadcast_object_list,
    get_comm_device,
    get_default_group,
    get_world_size,
    is_main_process,
)
from torch import Tensor

from .errors import UsageError

T = TypeVar("T")


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and return its result or raise its UsageError on every rank.

    The other ranks may not see the same file system.
    """
    result: list[Any] = [None]
    if is_main_process():
        try:
            result[0] = function()
        except UsageError as error:
            result[0] = error
    broadcast_object_list(result)
    if isinstance(result[0], UsageError):
        raise result[0]
    return result[0]


def reduce_maximum(value: float | Tensor) -> Tensor:
    """Return the maximum of `value` over all ranks. Under NCCL it stays on the GPU, without a sync."""
    if get_world_size() == 1:
        return torch.as_tensor(value)
    device = get_comm_device(get_default_group())
    # `full` passes a number as a kernel's argument; `tensor` would make a blocking copy.
    result = (
        value.to(device, torch.float32, copy=True)
        if isinstance(value, Tensor)
        else torch.full((), float(value), device=device)
    )
    all_reduce(result, "max")
    return result
