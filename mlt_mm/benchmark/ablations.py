"""The ablations of the paper's Tables 6 and 7, built from the reference modules in `literal`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..nn.spec import StageSpec
from . import literal


class LiteralMHSA(nn.Module):
    """Multi-head self-attention on an NCHW feature map."""

    def __init__(self, channels: int, num_heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(channels, num_heads, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).transpose(1, 2)
        return self.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)


class _ZeroOutput(nn.Module):
    """Disables the residual branch that it replaces."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


def build_literal_block(spec: StageSpec) -> literal.Block:
    """Build a reference block with the attention, feed-forward network and IIE setting of `spec`."""
    channels = spec.width
    block = literal.Block(channels, spec.compression_ratio, spec.pool_sizes)
    if not spec.iie:
        block.shsa.iie = nn.ModuleList(_ZeroOutput() for _ in spec.pool_sizes)
    if spec.attention == "mhsa":
        block.add_module("shsa", LiteralMHSA(channels, spec.compression_ratio))
    if spec.ffn == "mlp":
        mlp = [nn.Conv2d(channels, 4 * channels, 1), nn.GELU(), nn.Conv2d(4 * channels, channels, 1)]
        block.add_module("cim", nn.Sequential(*mlp))
    return block


def build_literal_backbone(specs: Sequence[StageSpec]) -> literal.LiteralMLT:
    """Build the reference backbone with the blocks of `specs`, whose widths must equal `literal.WIDTHS`."""
    backbone = literal.LiteralMLT()
    for index, spec in enumerate(specs):
        layers = backbone.stages[index].children()
        embedding = [layer for layer in layers if not isinstance(layer, literal.Block)]
        blocks = [build_literal_block(spec) for _ in range(spec.depth)]
        backbone.stages[index] = nn.Sequential(*embedding, *blocks)
    return backbone
