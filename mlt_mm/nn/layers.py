"""The small layers that several parts of the network share."""

import torch.nn.functional as F
from torch import Tensor, nn

from .cpu import project


def to_channels_first(x: Tensor) -> Tensor:
    """(B, H, W, C) → (B, C, H, W) as a view, which convolutions treat as `torch.channels_last`."""
    return x.permute(0, 3, 1, 2)


def to_channels_last(x: Tensor) -> Tensor:
    """(B, C, H, W) → (B, H, W, C) as a view."""
    return x.permute(0, 2, 3, 1)


def is_unmodified(module: nn.Module, expected_type: type[nn.Module]) -> bool:
    """Return whether `module` has exactly `expected_type`, and no hook or attribute changes its result."""
    return type(module) is expected_type and not (
        module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    )


def apply_depthwise_conv(x: Tensor, flat_weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a 3×3 depthwise convolution to (B, H, W, C)."""
    # Through this view, the gradient gets the parameter's own strides, which DDP's buckets expect.
    weight = flat_weight.view(-1, 1, 3, 3)
    return to_channels_last(F.conv2d(to_channels_first(x), weight, bias, padding=1, groups=len(weight)))


class DepthwiseConv(nn.Conv2d):
    """A 3×3 depthwise convolution on (B, H, W, C): the paper's DWC."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return apply_depthwise_conv(x, self.weight.flatten(), self.bias)


class Projection(nn.Linear):
    """A 1×1 convolution or linear layer of a block, with truncated normal initialization."""

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__(in_width, out_width)
        nn.init.trunc_normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight, self.bias)
