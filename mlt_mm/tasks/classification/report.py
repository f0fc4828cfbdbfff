"""Label counts and sample visualizations for a classification dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...data.labels import get_class_labels
from ..palette import get_label_color, get_label_name
from .drawing import draw_class_captions


def count_labels(data_info: Mapping[str, Any]) -> Counter[int]:
    """Count each positive label of the image once."""
    return Counter(set(get_class_labels(data_info) or ()))


def draw_ground_truth(image: np.ndarray, sample: Any, classes: Sequence[str], scale: float) -> Image.Image:
    if (labels := get_class_labels(sample)) is None:
        return Image.fromarray(image)
    return draw_class_captions(
        image, [(get_label_name(label, classes), get_label_color(label)) for label in labels]
    )
