"""Draws class labels, for predictions and for ground truth."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from ...utils.drawing import Color, draw_caption

_MIN_LONG_SIDE = 320  # in pixels, so that the captions fit


def draw_class_captions(image: np.ndarray, captions: Sequence[tuple[str, Color]]) -> Image.Image:
    """Return the RGB `image` with `captions` listed in columns from its top left corner."""
    canvas = Image.fromarray(image)
    if max(canvas.size) < _MIN_LONG_SIDE:
        canvas = ImageOps.scale(canvas, _MIN_LONG_SIDE / max(canvas.size))
    x = y = 0
    for text, color in captions or [("no label", (0, 0, 0))]:
        top = y
        y = draw_caption(canvas, text, x, top, color)
        if 2 * y - top > canvas.height:  # another row would not fit
            x, y = x + canvas.width // 3, 0
    return canvas
