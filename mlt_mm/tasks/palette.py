"""Names and colors for class labels."""

from collections.abc import Sequence
from typing import Any

from ..data.labels import generate_color
from ..utils.drawing import Color


def get_label_color(label: int) -> Color:
    """Return the default RGB color of `label`."""
    red, green, blue = (round(255 * fraction) for fraction in generate_color(label))
    return red, green, blue


def get_label_name(label: int, classes: Sequence[str]) -> str:
    """Return the name of `label`, or its index as text if it is outside `classes`."""
    return classes[label] if 0 <= label < len(classes) else str(label)


def build_palette(num_classes: int, stored_palette: Any = None) -> tuple[Color, ...]:
    """Return `num_classes` RGB colors: those of `stored_palette`, followed by the default ones."""
    if not isinstance(stored_palette, list | tuple):  # mmdet also accepts a palette's name, or None
        stored_palette = ()
    colors = [(int(red), int(green), int(blue)) for red, green, blue in stored_palette[:num_classes]]
    return (*colors, *map(get_label_color, range(len(colors), num_classes)))
