"""Draws boxes and instance masks, for predictions and for ground truth."""

from collections.abc import Iterable, Sequence
from itertools import repeat

import cv2
import numpy as np
from PIL import Image, ImageDraw

from ...utils.drawing import Color, draw_caption, get_font_size

_MASK_ALPHA = 128


def draw_instances(
    image: np.ndarray,
    boxes: Sequence[Sequence[float]],
    captions: Sequence[str],
    colors: Sequence[Color],
    masks: Iterable[np.ndarray] = (),
    *,
    mask_origins: Iterable[tuple[int, int]] = repeat((0, 0)),
    font_size: int | None = None,
) -> Image.Image:
    """Return the RGB `image` with the instances drawn in order. An empty caption is not drawn.

    `masks` yields bool arrays, if any. Each covers the region that starts at its (x, y) in `mask_origins`.
    """
    canvas = Image.fromarray(image)
    font_size = font_size or get_font_size(canvas)
    for mask, (mask_left, mask_top), color in zip(masks, mask_origins, colors, strict=False):
        columns = mask.T.view(np.uint8)  # contiguous for a decoded RLE, which is column-major
        y, x, height, width = cv2.boundingRect(columns)
        if width:
            alpha = cv2.transpose(columns[x : x + width, y : y + height] * _MASK_ALPHA)
            canvas.paste(color, (mask_left + x, mask_top + y), Image.fromarray(alpha))
    drawer = ImageDraw.Draw(canvas)
    for (left, top, right, bottom), color in zip(boxes, colors, strict=True):
        box = left, top, max(left, right), max(top, bottom)
        drawer.rectangle(box, outline=color, width=font_size // 6)
    for (left, top, _, _), caption, color in zip(boxes, captions, colors, strict=True):
        if caption:
            draw_caption(canvas, caption, left, top, color, font_size=font_size)
    return canvas
