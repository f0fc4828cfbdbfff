"""Reading and validating segmentation masks, whose values must be class labels or the ignore index."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from io import BytesIO
from typing import Any

import cv2
import numpy as np
from mmseg.datasets import transforms
from PIL import Image

from ..utils.errors import UsageError, format_count
from .images import format_size
from .label_values import DEFAULT_IGNORE_INDEX, UINT8_VALUES, compute_histogram, to_mask_values
from .labels import get_metainfo
from .mask_files import check_zero_and_one, read_mask
from .readers import FileReader
from .validation.problems import format_list


class LoadAnnotations(transforms.LoadAnnotations, FileReader):
    """mmseg's LoadAnnotations, which also rejects invalid masks.

    Args:
        num_classes: The head's number of classes. A label must be below it, or in `ignored`.
        ignored: The head's ignore indices.
    """

    def __init__(
        self,
        *args: Any,
        num_classes: int = 256,
        ignored: Sequence[int] = (DEFAULT_IGNORE_INDEX,),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.num_classes, self.ignored = num_classes, ignored

    def count_labels(self, sample: dict[str, Any]) -> Counter[int]:
        """Count the pixels of each label in the mask of `sample`."""
        if "gt_seg_map" not in sample:
            return Counter()
        counts = compute_histogram(sample["gt_seg_map"])
        return Counter({int(label): int(counts[label]) for label in counts.nonzero()[0]})

    def find_label_problems(self, dataset: Any, label_counts: Counter[int], image_count: int) -> list[str]:
        """Detect a class that is read as the ignore index, and binary masks with the values 0 and 255."""
        has_ignored_pixels = DEFAULT_IGNORE_INDEX in label_counts
        if not (hasattr(dataset, "reduce_zero_label") and has_ignored_pixels) or dataset.label_map:
            return []
        subject = f"The {image_count} masks read in {dataset.data_prefix.get('seg_map_path')}"
        labels = label_counts.keys() - {DEFAULT_IGNORE_INDEX}
        class_count = len(get_metainfo(dataset).get("classes") or ())
        ignore_index = (
            0 if dataset.reduce_zero_label else getattr(dataset, "void_label", DEFAULT_IGNORE_INDEX)
        )
        lacks_last_label = class_count - 2 in labels and class_count - 1 not in labels
        if ignore_index < class_count and lacks_last_label and len(labels) >= class_count - 2:
            return [
                f"{subject} have the values 0 to {class_count - 1}, but {class_count} classes with "
                f"ignore_index={ignore_index} also need the value {class_count}. If {ignore_index} is a "
                "class, remove reduce_zero_label or --ignore-index. Otherwise, remove its name from the "
                "classes."
            ]
        if labels <= {0} and class_count != 1:
            return [
                f"{subject} contain only the first class and the ignore index. If they are 0 and 255 masks, "
                "use the template with two classes and no --ignore-index, or save the foreground as 1. See "
                "docs/custom-data.md."
            ]
        return []

    def describe_missing_targets(self, dataset: Any, samples: list[dict[str, Any]]) -> str | None:
        """Read the masks of `samples` until one has a labeled pixel, and return a message if none has."""
        if "seg_map_path" not in samples[0]:
            return None
        for sample in map(deepcopy, samples):
            try:
                self(sample)
            except UsageError:  # the sample check reports invalid files
                return None
            if not np.isin(sample["gt_seg_map"], self.ignored).all():
                return None
        return (
            f"Every pixel of the {format_count(len(samples), 'mask')} in "
            f"{dataset.data_prefix.get('seg_map_path')} is the ignore index, so there is nothing to train on "
            "or to evaluate. Export the masks with their labels, and check --ignore-index and "
            "reduce_zero_label."
        )

    def _load_seg_map(self, results: dict[str, Any]) -> None:
        path = str(results["seg_map_path"])
        values = read_mask(
            path,
            self.backend_args,
            is_binary=bool(results.get("binary_masks")),
            colors=results.get("mask_colors"),
        )
        if results.get("zero_and_one_masks"):
            check_zero_and_one(values, path)
        if values.shape != tuple(results.get("ori_shape", values.shape)):
            raise UsageError(
                f"{path} is {format_size(values.shape)}, but its image is "
                f"{format_size(results['ori_shape'])}. Export the mask again at the image's size."
            )
        label_table = self._build_label_table(results)
        is_invalid = (label_table >= self.num_classes) & ~np.isin(label_table, self.ignored)
        if _contains_any(values, is_invalid):
            valid_values = UINT8_VALUES[label_table < self.num_classes]
            raise UsageError(
                f"{path} contains {format_list(np.unique(values[is_invalid[values]]).tolist())}, but the "
                f"{self.num_classes} classes have the values {valid_values.min()} to {valid_values.max()}. "
                "List every class, including the background, or set the ignore index: --ignore-index for a "
                "template, and the head's ignore_index otherwise. To ignore 0, use --ignore-index 0 or "
                "reduce_zero_label."
            )
        is_identity = (label_table == UINT8_VALUES).all()
        results["gt_seg_map"] = values if is_identity else cv2.LUT(values, label_table)
        results["seg_fields"].append("gt_seg_map")

    def _build_label_table(self, results: dict[str, Any]) -> np.ndarray:
        """Return the lookup table from mask value to label, after `reduce_zero_label` and `label_map`."""
        if self.reduce_zero_label not in (None, results["reduce_zero_label"]):
            raise UsageError(
                f"LoadAnnotations has reduce_zero_label={self.reduce_zero_label}, but the dataset has "
                f"reduce_zero_label={results['reduce_zero_label']}. Set both to the same value."
            )
        reduced_labels = (
            np.array([DEFAULT_IGNORE_INDEX, *range(DEFAULT_IGNORE_INDEX - 1), DEFAULT_IGNORE_INDEX])
            if results["reduce_zero_label"]
            else UINT8_VALUES
        )
        label_map = results.get("label_map") or {}
        return np.array([label_map.get(label, label) for label in reduced_labels.tolist()]).astype(np.uint8)


def _contains_any(values: np.ndarray, is_selected: np.ndarray) -> bool:
    """Return whether `is_selected[values].any()`. Comparing with ranges is faster than a table lookup."""
    ranges = np.flatnonzero(np.diff(is_selected, prepend=False, append=False)).reshape(-1, 2)
    return any(
        cv2.countNonZero(cv2.inRange(values, (start,), (stop - 1,))) for start, stop in ranges.tolist()
    )


def encode_labels(labels: np.ndarray, dataset: Any) -> np.ndarray:
    """Return the values that `labels` have in the masks of `dataset`."""
    ignore_index = getattr(dataset, "void_label", DEFAULT_IGNORE_INDEX)
    values = to_mask_values(labels, 0 if getattr(dataset, "reduce_zero_label", False) else ignore_index)
    return values * 255 if getattr(dataset, "binary_masks", False) else values


def encode_mask(labels: np.ndarray, dataset: Any) -> bytes:
    """Return the (H, W) `labels` as a PNG with the values or the colors of the masks of `dataset`."""
    mask = Image.fromarray(encode_labels(labels, dataset))
    if colors := getattr(dataset, "mask_colors", None):
        palette = np.zeros((256, 3), np.uint8)
        for *color, label in colors:
            palette[label] = color
        mask.putpalette(palette.tobytes())
    mask.save(content := BytesIO(), "PNG")
    return content.getvalue()
