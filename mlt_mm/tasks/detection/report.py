"""Label counts and sample visualizations for a detection dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ..palette import get_label_color, get_label_name
from .drawing import draw_instances


def count_labels(data_info: Mapping[str, Any]) -> Counter[int]:
    """Count the objects of each class, except the ignored ones such as crowds."""
    instances = (instance for instance in data_info.get("instances", ()) if not instance.get("ignore_flag"))
    return Counter(instance["bbox_label"] for instance in instances if "bbox_label" in instance)


def draw_ground_truth(image: np.ndarray, sample: Any, classes: Sequence[str], scale: float) -> Image.Image:
    instances = sample.get("gt_instances", ())
    if "labels" not in instances:
        return Image.fromarray(image)
    labels = instances.labels.tolist()
    masks = (
        cv2.resize((mask > 0).view(np.uint8), image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(
            bool
        )
        for mask in (instances.masks.to_ndarray() if "masks" in instances else ())
    )
    return draw_instances(
        image,
        (getattr(instances.bboxes, "tensor", instances.bboxes) * scale).tolist(),
        [get_label_name(label, classes) for label in labels],
        [get_label_color(label) for label in labels],
        masks,
    )
