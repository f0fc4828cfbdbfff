"""Counting parameters, and the multiply-adds of all convolutions and matrix multiplications."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

_MATMUL_OPS = ("mm", "addmm", "bmm", "baddbmm")  # the last two arguments of each are the operands


@dataclass(frozen=True)
class MultiplyAdds:
    layers: int  # one operand is a weight or a constant
    attention: int  # both operands are activations, as in Q·Kᵀ and A·V

    @property
    def total(self) -> int:
        return self.layers + self.attention


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def count_multiply_adds(
    module: nn.Module, input_shape: Sequence[int], forward: Callable[[Tensor], Any] | None = None
) -> MultiplyAdds:
    """Count one call of `module`, or of `forward`, which calls its submodules, on an input of `input_shape`.

    `module` is left frozen, in eval mode and on the meta device. That device computes nothing, and
    decomposes fused attention into matrix multiplications.
    """
    module.to("meta").eval()  # mmdet's `eval` returns None, so it cannot be chained further
    # With the weights frozen, exactly the tensors that depend on the input have `requires_grad`.
    module.requires_grad_(False)
    inputs = torch.empty(*input_shape, device="meta", requires_grad=True)
    counter = FlopCounterMode(display=False)
    with torch.enable_grad(), counter, _AttentionFlopCounter(counter) as attention:
        (forward or module)(inputs)
    return MultiplyAdds((counter.get_total_flops() - attention.flops) // 2, attention.flops // 2)


class _AttentionFlopCounter(TorchDispatchMode):
    """Sums the FLOPs that `counter` records for fused attention and for matmuls of two activations."""

    def __init__(self, counter: FlopCounterMode) -> None:
        super().__init__()
        self.counter = counter
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op_name = func.overloadpacket.__name__
        is_activation_matmul = op_name in _MATMUL_OPS and args[-1].requires_grad and args[-2].requires_grad
        if not ("attention" in op_name or is_activation_matmul):
            return func(*args, **(kwargs or {}))
        flops_before = self.counter.get_total_flops()
        output = func(*args, **(kwargs or {}))
        if self.counter.get_total_flops() == flops_before:
            raise RuntimeError(
                f"torch {torch.__version__} cannot count the FLOPs of {func}, so the total would be too low."
            )
        self.flops += self.counter.get_total_flops() - flops_before
        return output
