"""Building a model without random initialization, for parameters that a checkpoint then overwrites."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# `nn.init.trunc_normal_` is not overridable, and calls one of the Tensor methods.
_RANDOM_FILLS = (nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_, Tensor.normal_, Tensor.uniform_)


class SkipRandomInit(TorchFunctionMode):
    """A context that fills parameters with zeros instead of random values, in the current thread only.

    Other tensors are initialized as usual, unlike on the meta device. They can still differ if they are
    computed from a parameter or drawn from a seeded generator, so use this only for allowlisted components.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FILLS and isinstance(
            tensor := args[0] if args else kwargs["tensor"], nn.Parameter
        ):
            return nn.init.zeros_(tensor)
        return func(*args, **kwargs)
