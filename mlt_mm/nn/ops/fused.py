"""The operators on Triton kernels. Importing this module imports Triton."""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import to_channels_first, to_channels_last
from ..pooling import PyramidBins
from . import functions
from .kernels.pooling import RegionBoxes, compute_region_boxes
from .packing import pack_stage
from .reference import TorchOps, is_batch_norm, is_synchronized


class TritonOps(TorchOps):
    """Serves one forward pass of one stage. It reads the modules' parameters instead of calling them."""

    def __init__(self, stage: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._weights = pack_stage(stage, dtype)

    def normalize(self, norm: Any, x: Tensor, *, relu: bool = False) -> Tensor:
        if not (is_batch_norm(norm) and norm.affine and x.numel() > x.shape[1]) or is_synchronized(norm):
            return super().normalize(norm, x, relu=relu)
        x, lower_bound = to_channels_last(x).contiguous(), 0.0 if relu else -math.inf
        return to_channels_first(functions.BatchNorm.apply(x, norm, lower_bound, norm.weight, norm.bias))

    def encode_position(self, position: Any, x: Tensor) -> Tensor:
        return self._apply(functions.PositionEncoding, position, x.to(self._dtype).contiguous())

    def compute_bins(self, pyramid: PyramidBins, x: Tensor) -> RegionBoxes:
        return compute_region_boxes(pyramid, x.shape[1], x.shape[2])

    def apply_attention(self, attention: Any, x: Tensor, bins: RegionBoxes) -> tuple[Tensor, Tensor]:
        constants = bins, attention.scale, attention.norm.eps, torch.is_grad_enabled()
        return self._apply(functions.SHSA, attention, x, *constants)

    def apply_ffn(self, ffn: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply(functions.CIM, ffn, x)

    def add_norm(self, norm: Any, shortcut: Tensor, update: Tensor, scales: Tensor | None) -> Tensor:
        return self._apply(functions.AddNorm, norm, shortcut, update, scales, norm.eps)

    def _apply(self, function: Any, module: nn.Module, *inputs: Any) -> Any:
        weights = self._weights[module]
        return function.apply(*inputs, weights, *chain.from_iterable(weights.groups))
