"""Equivalent replacements for the modules that would run slowly in ONNX, or only at the traced size."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from ..nn.layers import is_unmodified, to_channels_first, to_channels_last
from ..nn.pooling import PyramidBins, pool_pyramid
from ..nn.trunk import Stage
from ..tasks.export import ExportNetwork
from .stage import rewrite_stage


class AdaptivePool(nn.Module):
    """`AdaptiveAvgPool2d` as matrix multiplications, because ONNX pooling has a fixed window size."""

    def __init__(self, output_size: int) -> None:
        super().__init__()
        self.output_size = output_size
        self.bins = PyramidBins([output_size])

    def forward(self, x: Tensor) -> Tensor:
        regions = pool_pyramid(to_channels_last(x), self.bins(to_channels_last(x)))
        return to_channels_first(regions.view(x.shape[0], self.output_size, self.output_size, -1))


def make_exportable(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with the replacement modules, in eval mode."""
    model = deepcopy(model)
    for module in list(model.modules()):
        if isinstance(module, Stage):
            rewrite_stage(module)
        for name, child in list(module.named_children()):
            if replacement := _get_replacement(model, child):
                module.add_module(name, replacement)
    return model.eval()


def _get_replacement(model: nn.Module, module: Any) -> nn.Module | None:
    if is_unmodified(module, nn.AdaptiveAvgPool2d) and isinstance(module.output_size, int):
        return AdaptivePool(module.output_size)
    return model.get_exportable_module(module) if isinstance(model, ExportNetwork) else None
