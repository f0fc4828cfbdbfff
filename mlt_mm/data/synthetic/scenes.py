"""Synthetic street scenes with exact labels: sky, road, and four object classes."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

Color = tuple[int, int, int]


@dataclass(frozen=True)
class ObjectStyle:
    aspect_ratio: float  # width over height
    colors: tuple[Color, ...]
    outline: tuple[tuple[float, float], ...]  # in a unit square
    circles: tuple[tuple[float, float, float, Color], ...]  # x, y, radius relative to the height, color


_DARK, _WHITE, _RED = (30, 30, 35), (240, 240, 240), (210, 35, 35)
# fmt: off
OBJECT_STYLES = {
    "person": ObjectStyle(
        0.55, ((150, 60, 170), (40, 150, 80), (230, 130, 40)),
        ((.3, 0), (.7, 0), (.7, .25), (1, .3), (1, .6), (.85, .6), (.85, 1), (.15, 1), (.15, .6), (0, .6),
         (0, .3), (.3, .25)),
        ((.5, .13, .11, (235, 190, 150)),),
    ),
    "car": ObjectStyle(
        1.7, ((40, 70, 200), (230, 200, 40), (20, 150, 160)),
        ((.28, 0), (.72, 0), (.84, .4), (1, .48), (1, 1), (0, 1), (0, .48), (.16, .4)),
        ((.24, .8, .18, _DARK), (.76, .8, .18, _DARK), (.5, .25, .15, _WHITE)),
    ),
    "traffic light": ObjectStyle(
        0.5, (_DARK, (65, 55, 30)),
        ((0, 0), (1, 0), (1, 1), (0, 1)),
        ((.5, .2, .12, _RED), (.5, .5, .12, (240, 200, 40)), (.5, .8, .12, (40, 200, 80))),
    ),
    "sign": ObjectStyle(
        1.0, (_RED, (200, 60, 100)),
        ((.3, 0), (.7, 0), (1, .3), (1, .7), (.7, 1), (.3, 1), (0, .7), (0, .3)),
        ((.5, .5, .22, _WHITE),),
    ),
}
# fmt: on
CLASSES = ("road", "sky", *OBJECT_STYLES)


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    labels: np.ndarray  # (H, W), indices into CLASSES
    objects: list[tuple[str, np.ndarray]]  # class name, and outline in pixels with shape (points, 2)


def draw_scene(
    rng: np.random.Generator, width: int, height: int, object_classes: list[str], noise_std: float
) -> Scene:
    """Draw one object for each name in `object_classes`, and add Gaussian noise of `noise_std`.

    The objects never overlap, so an outline is also the visible mask.
    """
    image = Image.new("RGB", (width, height), _randomize_color(rng, (105, 100, 100)))
    labels = Image.new("L", (width, height), CLASSES.index("road"))
    image_canvas, label_canvas = ImageDraw.Draw(image), ImageDraw.Draw(labels)
    left, right = rng.uniform(0.25, 0.65, 2) * height
    sky = [(0, 0), (width, 0), (width, right), (0, left)]
    image_canvas.polygon(sky, _randomize_color(rng, (155, 195, 230)))
    label_canvas.polygon(sky, CLASSES.index("sky"))

    objects = []
    column_width = width / len(object_classes)
    for column, name in enumerate(object_classes):
        style = OBJECT_STYLES[name]
        object_height = rng.uniform(0.6, 0.95) * min(0.75 * height, column_width / style.aspect_ratio)
        size = np.array([object_height * style.aspect_ratio, object_height])
        corner = (column * column_width, 0) + rng.uniform(size=2) * ((column_width, height) - size)
        outline = corner + np.array(style.outline) * size
        image_canvas.polygon(
            outline.ravel().tolist(), _randomize_color(rng, style.colors[rng.integers(len(style.colors))])
        )
        label_canvas.polygon(outline.ravel().tolist(), CLASSES.index(name))
        for x, y, radius, color in style.circles:
            center = corner + size * (x, y)
            image_canvas.ellipse(
                [*(center - radius * object_height), *(center + radius * object_height)], color
            )
        objects.append((name, outline))

    noisy = np.asarray(image) + rng.normal(0, noise_std, (height, width, 3))
    return Scene(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), np.asarray(labels), objects)


def _randomize_color(rng: np.random.Generator, color: Color) -> tuple[int, ...]:
    return tuple((color + rng.integers(-20, 21, 3)).clip(0, 255).tolist())
