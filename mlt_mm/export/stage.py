"""Replacements for the modules of an MLT stage, which trace to fewer and faster ONNX nodes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.attention import SHSA
from ..nn.feedforward import MLP
from ..nn.layers import to_channels_first, to_channels_last
from ..nn.ops.folded_layers import fold_projections
from ..nn.pooling import Bins
from ..nn.trunk import Stage


def rewrite_stage(stage: Stage) -> None:
    """Replace the modules of `stage` in place, unless it has custom modules or hooks."""
    if stage.executor.find_customization(stage):
        return
    stage.add_module("position", _PositionEncoding(stage.position.conv))
    blocks: Any = stage.blocks
    for block in blocks:
        if isinstance(block.attention, SHSA):
            block.attention = _SHSA(block.attention, stage.bins)
        for mlp in [module for module in block.ffn.modules() if isinstance(module, MLP)]:
            mlp.add_module("expand", _PointwiseConv(mlp.expand))
            mlp.add_module("reduce", _PointwiseConv(mlp.reduce))


class _Reshape(torch.autograd.Function):
    """ONNX's Reshape, where 0 keeps a size. Tracing `x.shape` would add about ten nodes to each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *shape: int) -> Tensor:
        return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]).clone()

    @staticmethod
    def symbolic(graph: Any, x: Any, *shape: int) -> Any:
        return graph.op("Reshape", x, graph.op("Constant", value_t=torch.tensor(shape)))


class _PointwiseConv(nn.Module):
    """A `Projection` of (B, H, W, C) as a convolution.

    ONNX Runtime then cancels the transposes, and keeps all of CIM in its convolutions' own layout.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(linear.weight[:, :, None, None])
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return to_channels_last(F.conv2d(to_channels_first(x), self.weight, self.bias))


class _PositionEncoding(nn.Module):
    """Multiplies in the layout of the convolutions before it."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self.width = conv.weight, conv.bias, conv.groups

    def forward(self, x: Tensor) -> Tensor:
        x = to_channels_first(x)
        return to_channels_last(
            x * F.conv2d(x, self.weight, self.bias, padding=1, groups=self.width).sigmoid()
        )


class _SHSA(nn.Module):
    """`SHSA` with folded weights. The keys and values keep separate layers, and so their own int8 scales."""

    slot_indices: Tensor

    def __init__(self, shsa: Any, pyramid: Any) -> None:
        super().__init__()
        self.width, self.attention_width = shsa.compress.in_features, shsa.compress.out_features
        self.max_size, self.level_count = max(pyramid.sizes), len(pyramid.sizes)
        self.compress, self.norm = _build_linear(shsa.compress.weight, shsa.compress.bias), shsa.norm
        folded = fold_projections(shsa)
        self.keys, self.values = _build_linear(*folded.keys), _build_linear(*folded.values)
        self.offsets = self.query = self.recover = self.iie = None
        if folded.query is None:
            # A vector stays in float32 in an int8 graph, and a constant offset does not change the softmax.
            self.offsets = nn.Parameter(folded.offsets[0][0])
        else:
            self.query = _build_linear(*shsa.fuse_query_projection())
            self.recover = _build_linear(shsa.recover.weight, shsa.recover.bias)
        if convs := list(shsa.iie.values()):
            channel_count = self.level_count * self.attention_width
            self.iie = nn.Conv2d(channel_count, channel_count, 3, padding=1, groups=channel_count)
            self.iie.weight = nn.Parameter(torch.cat([conv.weight for conv in convs]))
            self.iie.bias = nn.Parameter(torch.cat([conv.bias for conv in convs]))
        # `stack_levels` as a Gather, which is faster than a scatter. Empty slots read an appended zero.
        region_count = len(pyramid.stack_indices)
        slot_indices = torch.full((self.max_size**2 * self.level_count,), region_count)
        slot_indices[pyramid.stack_indices] = torch.arange(region_count)
        self.register_buffer("slot_indices", slot_indices)

    def compute_context(self, x: Tensor, bins: Bins) -> tuple[Tensor, ...]:
        strips = _reshape(bins.rows @ _reshape(x, 0, 0, -1), 0, 0, -1, self.width)
        regions = _reshape(bins.columns @ strips, 0, -1, self.width).index_select(1, bins.pair_indices)
        regions = self.compress(regions)
        if self.iie:
            stacked = F.pad(regions, (0, 0, 0, 1)).index_select(1, self.slot_indices)
            stacked = to_channels_first(_reshape(stacked, 0, self.max_size, self.max_size, -1))
            stacked = _reshape(to_channels_last(self.iie(stacked)), 0, -1, self.attention_width)
            regions = regions + stacked.index_select(1, bins.stack_indices)
        return (self.norm(regions),)

    def forward(self, x: Tensor, regions: Tensor) -> Tensor:
        tokens = _reshape(x, 0, -1, self.width)
        logits = (self.query(tokens) if self.query else tokens) @ self.keys(regions).transpose(1, 2)
        if self.offsets is not None:
            logits = logits + (regions @ self.offsets).unsqueeze(1)
        attended = logits.softmax(-1) @ self.values(regions)
        return (self.recover(attended) if self.recover else attended).reshape_as(x)


def _reshape(x: Tensor, *shape: int) -> Tensor:
    return _Reshape.apply(x, *shape)


def _build_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), nn.Parameter(bias)
    return linear
