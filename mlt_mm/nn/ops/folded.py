"""The operators for float32 inference on a CPU, with weights that are folded and packed once.

Large feature maps are split as in `tiled.py`. Without gradients, they can be updated in place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import to_channels_first, to_channels_last
from . import tiled
from .folded_layers import FoldedFFN, FoldedSHSA, PackedConv
from .reference import TorchOps, is_batch_norm


class Tile(NamedTuple):
    """A few whole images, or a band of one image's rows."""

    images: slice
    rows: slice


# Returns shortcut + update for a tile, or for the whole feature map if the argument is None.
SumFunction = Callable[[Tile | None], Tensor]


class FoldedOps(TorchOps):
    """Serves one stage until its weights change. Its updates are `SumFunction`s, which `add_norm` calls."""

    def __init__(self, stage: Any) -> None:
        self._layers: dict[nn.Module, Any] = {stage.position: PackedConv.from_depthwise(stage.position.conv)}
        for name, conv in stage.embedding.named_children():
            norm = getattr(stage.embedding, name.replace("conv", "norm"), None)
            if name.startswith("conv") and _can_pack(conv, norm):
                self._layers[conv] = PackedConv.from_conv(conv, norm)
        for block in stage.blocks:
            self._layers |= {block.attention: FoldedSHSA(block.attention), block.ffn: FoldedFFN(block.ffn)}
        self._bins_by_size: dict[torch.Size, Any] = {}

    def run_stage(self, stage: Any, x: Tensor) -> Tensor:
        with torch._C._AutoDispatchBelowADInplaceOrView():  # `no_grad` would still track every view
            return stage.run_blocks(stage.embedding(x, self), None, self)

    def convolve(self, conv: nn.Module, norm: nn.Module | None, x: Tensor, *, relu: bool = False) -> Tensor:
        if conv not in self._layers:
            return super().convolve(conv, norm, x, relu=relu)
        return self._layers[conv](x, "relu" if relu else "none")

    def encode_position(self, position: Any, x: Tensor) -> Tensor:
        return to_channels_last(self._layers[position](to_channels_first(x))).sigmoid_().mul_(x).contiguous()

    def compute_bins(self, pyramid: Any, x: Tensor) -> Any:
        bins = self._bins_by_size.get(x.shape[1:3]) or pyramid(x)
        self._bins_by_size = {x.shape[1:3]: bins}  # only the last size
        return bins

    def apply_attention(self, attention: Any, x: Tensor, bins: Any) -> tuple[Tensor, SumFunction]:
        folded = self._layers[attention]
        context = folded.compute_context(x, bins)

        def compute_sum(tile: Tile | None) -> Tensor:
            return folded(x[tile], *(t[tile.images] for t in context)) if tile else folded(x, *context)

        return x, compute_sum

    def apply_ffn(self, ffn: Any, x: Tensor) -> tuple[Tensor, SumFunction]:
        folded = self._layers[ffn]

        def compute_sum(tile: Tile | None) -> Tensor:
            images = x[tile.images] if tile else x
            return folded(images, tile.rows if tile and len(images) == 1 else None)

        return x, compute_sum

    def add_norm(self, norm: Any, shortcut: Tensor, update: SumFunction, scales: Tensor | None) -> Tensor:
        assert scales is None
        if shortcut.numel() <= tiled.TILE_SIZE:
            return norm.forward(update(None))
        tile, *other_tiles = _list_tiles(shortcut)
        result = norm(update(tile))
        for next_tile in other_tiles:
            total = update(next_tile)  # reads the last rows of `tile`, so it must precede the write
            shortcut[tile] = result
            tile, result = next_tile, norm(total)
        shortcut[tile] = result
        return shortcut


def _can_pack(conv: Any, norm: nn.Module | None) -> bool:
    is_plain_conv = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return is_plain_conv and (norm is None or is_batch_norm(norm))


def _list_tiles(x: Tensor) -> list[Tile]:
    image_count, row_count = tiled.get_tile_shape(x)
    return [
        Tile(slice(image, image + image_count), slice(row, row + row_count))
        for image in range(0, x.shape[0], image_count)
        for row in range(0, x.shape[1], row_count)
    ]
