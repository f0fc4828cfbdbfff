"""Draws label maps, for predictions and for ground truth."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from ...utils.drawing import Color, draw_caption

_CAPTION_GRID_SIZE = 128  # cells along the longer side
_MIN_CAPTIONED_RADIUS = 3  # cells
_STRIP_PIXELS = 1 << 20


def list_row_strips(labels: np.ndarray) -> list[slice]:
    """Split the rows of `labels`, to bound the int64 copies that numpy's `take` and `bincount` make."""
    height, width = labels.shape
    row_count = max(_STRIP_PIXELS // width, 1)
    return [slice(top, top + row_count) for top in range(0, height, row_count)]


def draw_label_map(
    image: np.ndarray, labels: np.ndarray, classes: Sequence[str], palette: Sequence[Color]
) -> Image.Image:
    """Blend the colors of `labels` into the RGB `image`. Labels outside `classes` are left uncolored."""
    canvas, colors = Image.new("RGB", image.shape[1::-1]), np.array(palette, np.uint8)
    for rows in list_row_strips(labels):
        blended = cv2.addWeighted(image[rows], 0.5, colors.take(labels[rows], axis=0, mode="clip"), 0.5, 0)
        if (is_ignored := labels[rows] >= len(classes)).any():
            blended[is_ignored] = image[rows][is_ignored]
        canvas.paste(Image.fromarray(blended), (0, rows.start))
    step = -(-max(canvas.size) // _CAPTION_GRID_SIZE)
    grid = labels[::step, ::step]
    for label in np.unique(grid[grid < len(classes)]):
        # Each caption is at the point that is farthest from its class's boundary.
        distances = cv2.distanceTransform(np.pad(grid == label, 1).view(np.uint8), cv2.DIST_L2, 3)
        _, radius, _, (x, y) = cv2.minMaxLoc(distances[1:-1, 1:-1])
        if radius >= _MIN_CAPTIONED_RADIUS:
            draw_caption(canvas, classes[label], x * step, y * step, palette[label], is_centered=True)
    return canvas
