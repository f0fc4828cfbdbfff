"""Text drawing with Pillow. The toolboxes' visualizers are per-process singletons and use slow matplotlib."""

from functools import lru_cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, int, int]  # RGB, from 0 to 255


def get_font_size(image: Image.Image) -> int:
    return max(round(min(max(image.size) / 50, min(image.size) / 4)), 10)


def draw_caption(
    image: Image.Image,
    text: str,
    x: float,
    y: float,
    color: Color,
    *,
    is_centered: bool = False,
    font_size: int | None = None,
) -> int:
    """Draw `text` on a box of `color` at (x, y), shifted to stay inside `image`. Return the box's bottom."""
    text, size = " ".join(text.split()), font_size or get_font_size(image)
    font, margin = _load_font(size), size // 4
    width, height = round(font.getlength(text)) + 2 * margin, size + margin + 1
    if is_centered:
        x, y = x - width / 2, y - height / 2
    x, y = round(max(min(x, image.width - width), 0)), round(max(min(y, image.height - height), 0))
    is_light = 0.3 * color[0] + 0.6 * color[1] + 0.1 * color[2] > 128
    drawer = ImageDraw.Draw(image)
    drawer.rectangle((x, y, x + width - 1, y + height - 1), color)
    drawer.text((x + margin, y), text, "black" if is_light else "white", font)
    return y + height


@lru_cache(maxsize=16)
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's font, as mmengine requires it. Pillow's and OpenCV's lack most non-ASCII letters."""
    import matplotlib  # slow to import, and `import mlt_mm` does not need it

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
