"""Caches a stage's folded weights for as long as its tensors are unchanged.

A tensor's version counter misses a write through `.data`. Instead, each storage is marked as copy-on-write,
and torch clears that mark at any write. The storage has no second owner, so nothing is ever copied.
"""

import threading
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ..ops.folded import FoldedOps
from .structure import StageStructure
from .support import MIN_TORCH

SUPPORTS_FOLDING = torch.__version__ >= MIN_TORCH and torch.backends.mkldnn.is_available()
_TOKEN_NAME = "_mlt_fold_token"
_LOCK = threading.Lock()


class FoldCache:
    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy starts empty: oneDNN's packed weights cannot be pickled."""
        return FoldCache, ()

    def clear(self) -> None:
        self._structure: StageStructure | None = None
        self._tokens: list[object] | None = None
        self._ops: FoldedOps | None = None

    def get_ops(self, stage: Any, structure: StageStructure, x: Tensor) -> FoldedOps | None:
        """Return the operators with the current weights of `stage`, or None if they cannot run on `x`."""
        has_shsa = stage.executor.spec.attention == "shsa"
        if structure.uses_batch_statistics or not (has_shsa and _is_float32_cpu_inference(x)):
            return None
        with _LOCK:
            tensors = structure.tensors
            if structure is not self._structure or _list_tokens(tensors) != self._tokens:
                self.clear()
                if all(map(_can_fold, tensors)):
                    for tensor in tensors:
                        _mark_storage(tensor)
                    tokens = _list_tokens(tensors)
                    self._ops, self._structure, self._tokens = FoldedOps(stage), structure, tokens
            return self._ops


def _is_float32_cpu_inference(x: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        # A dispatch mode, such as a FLOP counter, does not know oneDNN's operators.
        and not torch._C._len_torch_dispatch_stack()
    )


def _can_fold(tensor: Tensor) -> bool:
    """A numpy array or another process could write to a storage that is shared or not resizable."""
    return (
        tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.int64)
        and tensor.untyped_storage().resizable()
        and not tensor.is_shared()
    )


def _list_tokens(tensors: list[Tensor]) -> list[object] | None:
    """Return the token of each tensor's storage, or None if one was written to since `_mark_storage`."""
    if not all(map(torch._C._is_cow_tensor, tensors)):  # type: ignore[attr-defined]
        return None
    return list(map(getattr, map(Tensor.untyped_storage, tensors), repeat(_TOKEN_NAME), repeat(None)))


def _mark_storage(tensor: Tensor) -> None:
    """A new token invalidates the caches of any other models that share the storage."""
    if _list_tokens([tensor]) in (None, [None]):
        torch._lazy_clone(tensor)
        setattr(tensor.untyped_storage(), _TOKEN_NAME, object())
