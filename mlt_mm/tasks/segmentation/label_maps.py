"""Computes label maps in tiles. mmseg's resized ADE20K logits take 14 GB at 24 megapixels."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from .argmax import compute_argmax_in_place
from .window_logits import WindowLogits

# The height and the element count of a tile. A CPU's tile stays in its cache, and a GPU's bounds the memory.
_CPU_TILE = 32, 1 << 19
_GPU_TILE = 256, 1 << 26
# Smaller logits use mmseg's operators. Tiles cost 4 ms to set up, and on a GPU they only save memory.
_MIN_CPU_ELEMENTS = 1 << 19
_MIN_GPU_ELEMENTS = 1 << 28


def should_use_tiles(logits: WindowLogits) -> bool:
    """Return whether `compute_label_map` is worthwhile for `logits`, and selects mmseg's labels."""
    (class_count, height, width), first_window = logits.shape, logits.windows[0]
    element_count = class_count * max(height * width, logits.rows.input_size * logits.columns.input_size)
    return (
        element_count >= (_MIN_CPU_ELEMENTS if first_window.is_cpu else _MIN_GPU_ELEMENTS)
        and first_window.dtype == torch.float32  # in half precision, mmseg's rounding creates many ties
        and not first_window.requires_grad
        and bool(torch.stack([window.sum() for window in logits.windows]).isfinite().all())
    )


def compute_label_map(views: Sequence[WindowLogits]) -> Tensor:
    """Return the (H, W) int16 argmax of one view's logits, or of several views' mean probabilities."""
    (class_count, height, width), first_window = views[0].shape, views[0].windows[0]
    tile_height, element_count = _CPU_TILE if first_window.is_cpu else _GPU_TILE
    tile_width = max(element_count // (class_count * tile_height), 1)
    labels = first_window.new_empty(height, width, dtype=torch.int16)
    tile_iterators = [view.iterate_tiles(tile_height, tile_width) for view in views]
    for top, left in product(range(0, height, tile_height), range(0, width, tile_width)):
        scores = next(tile_iterators[0])
        if len(views) > 1:
            scores = scores.softmax(1)
            for tiles in tile_iterators[1:]:
                scores += next(tiles).softmax(1)
        labels[top : top + tile_height, left : left + tile_width] = compute_argmax_in_place(scores).T
    return labels
