"""The torch operators on tiles of a large feature map, so that a block's data stays in the CPU cache.

A tile is a few whole images, or a band of one image's rows. Its intermediates are also small enough for
the allocator to reuse their memory, whereas large ones need new pages from the system each time.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..feedforward import RECEPTIVE_RADIUS
from .reference import FeatureMap, TorchOps

TILE_SIZE = 2**21  # elements
_MIN_ROWS = 8  # otherwise the tiles of a very wide feature map would consist mostly of overlap


class Tiles(NamedTuple):
    """For each group of images, its bands from top to bottom."""

    groups: list[Sequence[Tensor]]
    shape: torch.Size


class TiledOps(TorchOps):
    """Updates are generators, so that `add_norm` consumes each tile while it is in the cache."""

    def apply_attention(self, attention: Any, x: Tensor, bins: Any) -> tuple[FeatureMap, FeatureMap]:
        if x.numel() <= TILE_SIZE:
            return super().apply_attention(attention, x, bins)
        image_count, row_count = get_tile_shape(x)
        groups = [
            group.split(row_count, dim=1) if row_count < x.shape[1] else [group]
            for group in x.split(image_count)
        ]
        # The keys and values are all that a tile needs from the rest of its image.
        context = attention.compute_context(x, bins)
        contexts = zip(*(tensor.split(image_count) for tensor in context), strict=True)
        updates = (
            attention(band, *group_context)
            for bands, group_context in zip(groups, contexts, strict=True)
            for band in bands
        )
        return Tiles(groups, x.shape), updates

    def apply_ffn(self, ffn: Any, x: FeatureMap) -> tuple[FeatureMap, FeatureMap]:
        if not isinstance(x, Tiles):
            return super().apply_ffn(ffn, x)
        return x, (update for bands in x.groups for update in _apply_ffn_to_bands(ffn, bands))

    def add_norm(
        self, norm: Any, shortcut: FeatureMap, update: FeatureMap, scales: Tensor | None
    ) -> FeatureMap:
        if not isinstance(shortcut, Tiles):
            return super().add_norm(norm, shortcut, update, scales)
        image_counts = [len(bands[0]) for bands in shortcut.groups]
        group_scales: Iterable[Tensor | None] = (
            [None] * len(image_counts) if scales is None else scales.split(image_counts)
        )
        add_norm = super().add_norm
        groups: list[Sequence[Tensor]] = [
            [add_norm(norm, band, next(update), scale) for band in bands]
            for bands, scale in zip(shortcut.groups, group_scales, strict=True)
        ]
        return Tiles(groups, shortcut.shape)

    def to_tensor(self, x: FeatureMap) -> Tensor:
        if not isinstance(x, Tiles):
            return x
        return torch.cat([band.flatten() for bands in x.groups for band in bands]).view(x.shape)


def get_tile_shape(x: Tensor) -> tuple[int, int]:
    """Return the image count and row count of each tile of a (B, H, W, C) feature map."""
    image_size = x.shape[1:].numel()
    band_count = -(-image_size // TILE_SIZE)
    return max(TILE_SIZE // image_size, 1), max(-(-x.shape[1] // band_count), _MIN_ROWS)


def _apply_ffn_to_bands(ffn: Any, bands: Sequence[Tensor]) -> Iterator[Tensor]:
    """Apply `ffn` to each band, extended by the rows of its neighbors that are in its receptive field."""
    if len(bands) == 1:
        yield ffn(bands[0], recompute=True)
        return
    for index, band in enumerate(bands):
        above = [bands[index - 1][:, -RECEPTIVE_RADIUS:]] if index else []
        below = [bands[index + 1][:, :RECEPTIVE_RADIUS]] if index + 1 < len(bands) else []
        top = RECEPTIVE_RADIUS if above else 0
        yield ffn(torch.cat([*above, band, *below], dim=1), recompute=True)[:, top : top + band.shape[1]]
