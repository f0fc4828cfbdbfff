"""Mean intersection over union (mIoU)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmseg import evaluation
from torch import Tensor

from ..utils.errors import UsageError, format_count

_MIN_MEAN_RUN_LENGTH = 3


class IoUMetric(evaluation.IoUMetric):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.batch_matrices: list[Tensor] = []  # each confusion matrix of the last batch, for the report

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.batch_matrices = []
        super().process(data_batch, data_samples)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if not (self.format_only or any(label_area.any() for *_, label_area in results)):
            raise UsageError(
                f"mIoU has nothing to score: every pixel of the {format_count(len(results), 'mask')} "
                f"evaluated is ignored (ignore_index={self.ignore_index}) or not a class label. Use masks "
                "with labeled pixels."
            )
        return super().compute_metrics(results)

    def intersect_and_union(
        self, pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
    ) -> tuple[Tensor, ...]:
        """Compute the areas from one confusion matrix. mmseg filters and counts the pixels three times."""
        confusion_matrix = compute_confusion_matrix(pred_label, label, num_classes, ignore_index)
        self.batch_matrices.append(confusion_matrix)
        areas = confusion_matrix.diagonal(), confusion_matrix.sum(0), confusion_matrix.sum(1)
        intersection, predicted_area, label_area = (area[:num_classes].to(torch.float32) for area in areas)
        return intersection, predicted_area + label_area - intersection, predicted_area, label_area


def compute_confusion_matrix(
    pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
) -> Tensor:
    """Count the pixels that are not ignored, by label (row) and by prediction (column), as a CPU tensor.

    An extra last row and column count the values that are not class labels.
    """
    unknown_index, ignored_index = num_classes, num_classes + 1
    matrix_size = num_classes + 2
    run_lengths = None
    if label.is_cpu:
        pred_label, label, run_lengths = _encode_runs(pred_label, label)
    predicted, target = (
        labels.int().clamp(-1, unknown_index) % (unknown_index + 1) for labels in (pred_label, label)
    )
    pairs = target.masked_fill_(label == ignore_index, ignored_index).mul_(matrix_size).add_(predicted)
    counts = pairs.flatten().bincount(run_lengths, matrix_size * matrix_size).view(matrix_size, matrix_size)
    return counts[:ignored_index, :ignored_index].cpu().long()


def _encode_runs(pred_label: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return both values and the length of each run of pixels in which neither map changes.

    If the runs are too short to save time, return the maps themselves and None.
    """
    # numpy compares faster than torch, but has no bfloat16.
    predicted, target = (
        (labels.int() if labels.is_floating_point() else labels).numpy().ravel()
        for labels in (pred_label, label)
    )
    is_end = np.append((predicted[1:] != predicted[:-1]) | (target[1:] != target[:-1]), True)
    if np.count_nonzero(is_end) * _MIN_MEAN_RUN_LENGTH > len(target):
        return pred_label, label, None
    ends = np.flatnonzero(is_end)
    run_lengths = np.diff(ends, prepend=-1).astype(np.float64)
    return torch.from_numpy(predicted[ends]), torch.from_numpy(target[ends]), torch.from_numpy(run_lengths)
