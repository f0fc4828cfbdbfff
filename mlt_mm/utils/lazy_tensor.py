"""A tensor that is computed when it is first read, for large model outputs that most runs never read."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_METADATA_FUNCTIONS = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.__len__),
)


class LazyTensor(Tensor):
    """Behaves as the tensor `compute(source)`, which must have the given `shape`, `dtype` and `device`.

    Reading that metadata computes nothing. Any other operation runs on the computed tensor, which is cached.
    """

    _compute: Callable[[Any], Tensor]
    _source: Any

    def __new__(
        cls,
        compute: Callable[[Any], Tensor],
        source: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "LazyTensor":
        tensor = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        tensor._compute, tensor._source = compute, source
        return tensor

    @cached_property
    def _value(self) -> Tensor:
        value, self._source = self._compute(self._source), None
        return value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA_FUNCTIONS and get_lazy_source(args[0]) is not None:
            return super().__torch_function__(function, types, args, kwargs)
        return _call_with_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Serve the calls that bypass `__torch_function__`, such as that of `torch.tensor`."""
        return _call_with_values(function, args, kwargs)


def get_lazy_source(value: Any) -> Any:
    """Return the `source` of an unread LazyTensor, or else None: a reader may have modified the values."""
    return value._source if isinstance(value, LazyTensor) else None


def _call_with_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def get_value(item: Any) -> Any:
        return item._value if isinstance(item, LazyTensor) else item

    if function is Tensor.__deepcopy__:  # its second argument is a memo, whose identity matters
        return function(args[0]._value, *args[1:])
    return function(*tree_map(get_value, args), **tree_map(get_value, kwargs or {}))
