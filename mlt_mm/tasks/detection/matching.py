"""Compares two sets of detections, each in the form of an exported detector's outputs."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from ..prediction import MIN_SCORE

Outputs = Sequence[np.ndarray]  # boxes, scores, labels, batch indices and, for a mask head, masks

_TIE_TOLERANCE = 2e-6  # relative; a few rounding steps of a float32 logit
_MIN_IOU = 0.5
_MAX_SCORE_DIFFERENCE = 0.1


def compute_detection_errors(actual: Outputs, expected: Outputs, image_side: int) -> np.ndarray:
    """Pair the detections, and return each pair's largest error. A detection without a partner gets inf.

    Errors are relative to `image_side` for boxes and to the score for scores, and absolute for masks.
    """
    box_errors = np.abs(actual[0][:, None] - expected[0]).max(2) / image_side
    score_errors = np.abs(actual[1][:, None] - expected[1]) / expected[1].clip(min=1e-6)
    errors = np.where(_compare_labels(actual, expected), np.maximum(box_errors, score_errors), np.inf)
    # The cap keeps detections without a partner from pulling exact pairs apart.
    rows, columns = linear_sum_assignment(np.fmin(errors, 1e-2))
    pair_errors = errors[rows, columns]
    for actual_masks, expected_masks in zip(actual[4:], expected[4:], strict=True):
        mask_errors = np.abs(actual_masks[rows] - expected_masks[columns]).mean((1, 2))
        pair_errors = np.maximum(pair_errors, mask_errors)
    return np.pad(pair_errors, (0, max(errors.shape) - len(rows)), constant_values=np.inf)


def compute_tie_fraction(scores: np.ndarray) -> float:
    """Return the fraction of `scores` that equal the next lower one, up to rounding."""
    scores = np.sort(scores)
    return float(np.sum(np.diff(scores) <= _TIE_TOLERANCE * scores[1:]) / max(len(scores), 1))


def find_shared_detections(first: Outputs, second: Outputs, mask_threshold: float) -> list[bool]:
    """Return, for the confident detections of each set, whether the other set has the same object.

    Both sets are for one image. The best detection of each counts as confident, whatever its score.
    """
    ious = box_iou(torch.from_numpy(first[0]), torch.from_numpy(second[0])).numpy()
    is_match = _compare_labels(first, second) & (ious >= _MIN_IOU)
    is_match &= np.abs(first[1][:, None] - second[1]) <= _MAX_SCORE_DIFFERENCE
    for first_masks, second_masks in zip(first[4:], second[4:], strict=True):
        for row, column in zip(*is_match.nonzero(), strict=True):
            masks = np.stack([first_masks[row], second_masks[column]]) >= mask_threshold
            is_match[row, column] = masks.all(0).sum() >= _MIN_IOU * masks.any(0).sum()
    rows, columns = linear_sum_assignment(is_match * (first[1][:, None] + second[1]), maximize=True)
    results = []
    for scores, indices in ((first[1], rows), (second[1], columns)):
        confident = np.flatnonzero(scores >= min(MIN_SCORE, scores.max(initial=0)))
        results += np.isin(confident, indices[is_match[rows, columns]]).tolist()
    return results


def _compare_labels(first: Outputs, second: Outputs) -> np.ndarray:
    """Return, for each pair of detections, whether they have the same label and image."""
    return (first[2][:, None] == second[2]) & (first[3][:, None] == second[3])
