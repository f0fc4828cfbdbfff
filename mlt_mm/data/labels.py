"""Access to the labels and the metainfo of datasets and samples, and a color for each label."""

import colorsys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np


def list_leaf_datasets(dataset: Any) -> list[Any]:
    """Return the datasets that read files, inside `dataset` and its wrappers such as ConcatDataset."""
    children = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    return (
        [dataset]
        if children[0] is None
        else [leaf for child in children for leaf in list_leaf_datasets(child)]
    )


def get_metainfo(dataset: Any) -> Mapping[str, Any]:
    return getattr(dataset, "metainfo", {})


def get_class_labels(sample: Any) -> list[int] | None:
    """Return the positive labels of a classifier's sample, or None if it has no integer labels."""
    if (labels := sample.get("gt_label")) is None:
        scores = sample.get("gt_score")
        return None if scores is None else np.flatnonzero(np.asarray(scores) >= 0.5).tolist()
    with suppress(ValueError):  # a ragged list
        array = np.atleast_1d(labels)
        if array.ndim == 1 and array.dtype.kind in "iuf" and (array % 1 == 0).all():
            return array.astype(int).tolist()
    return None


def generate_color(label: int) -> tuple[float, float, float]:
    """Return an RGB color from 0 to 1 for `label`. Golden-angle hue steps keep adjacent labels distinct."""
    return colorsys.hsv_to_rgb(label * 0.381966 % 1, 0.8, 1)
