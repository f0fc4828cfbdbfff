"""The layers before a stage's blocks: the stem or a patch embedding, then the position encoding."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu import is_eager
from .layers import DepthwiseConv
from .ops import TORCH_OPS, TorchOps

NormLayer = Callable[[int], nn.Module]


class Stem(nn.Module):
    """ResT's stem: (B, C, H, W) → (B, width, ceil(H / 4), ceil(W / 4))."""

    def __init__(self, in_width: int, width: int, norm_layer: NormLayer) -> None:
        super().__init__()
        hidden_width = width // 2
        self.conv1 = nn.Conv2d(in_width, hidden_width, 3, stride=2, padding=1, bias=False)
        self.norm1 = norm_layer(hidden_width)
        self.conv2 = nn.Conv2d(hidden_width, hidden_width, 3, padding=1, bias=False)
        self.norm2 = norm_layer(hidden_width)
        self.conv3 = nn.Conv2d(hidden_width, width, 3, stride=2, padding=1, bias=False)

    def forward(self, x: Tensor, ops: TorchOps = TORCH_OPS) -> Tensor:
        # `to`, unlike `contiguous`, also marks a one-channel image as channels-last.
        x = x.to(memory_format=torch.channels_last)
        x = ops.convolve(self.conv1, self.norm1, x, relu=True)
        x = ops.convolve(self.conv2, self.norm2, x, relu=True)
        return ops.convolve(self.conv3, None, x)


class PatchEmbedding(nn.Module):
    """(B, C, H, W) → (B, width, ceil(H / 2), ceil(W / 2)), the rounding that FPNs expect."""

    def __init__(self, in_width: int, width: int, norm_layer: NormLayer) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_width, width, 2, stride=2)
        self.norm = norm_layer(width)

    def forward(self, x: Tensor, ops: TorchOps = TORCH_OPS) -> Tensor:
        # The convolution ignores the padding of an even dimension, so a traced graph can always pad.
        if not is_eager() or x.shape[2] % 2 or x.shape[3] % 2:
            x = F.pad(x, (0, 1, 0, 1), value=0.0)  # given the value, ONNX Runtime fuses it into `conv`
        return ops.convolve(self.conv, self.norm, x)


class PositionEncoding(nn.Module):
    """ResT's pixel attention, on (B, H, W, C)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = DepthwiseConv(width)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(x).sigmoid()
