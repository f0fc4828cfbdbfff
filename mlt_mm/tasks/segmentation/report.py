"""Sample visualizations for a segmentation dataset. The mask reader counts the pixels of each class."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ..palette import build_palette
from .drawing import draw_label_map


def draw_ground_truth(image: np.ndarray, sample: Any, classes: Sequence[str], scale: float) -> Image.Image:
    if "gt_sem_seg" not in sample or not classes:
        return Image.fromarray(image)
    labels = sample.gt_sem_seg.data[0].numpy().astype(np.uint16)
    labels = cv2.resize(labels, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return draw_label_map(image, labels, classes, build_palette(len(classes)))
