"""The errors of a single-label or multi-label classifier."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from mmpretrain.evaluation import MultiLabelMetric

from ..error_analysis import ClassScores, ErrorAnalysis, SampleError, compute_ratios
from .prediction import has_multi_label_head

_MAX_LISTED_LABELS = 8


class ClassificationAnalysis(ErrorAnalysis):
    ranking_description = "The most confident wrong predictions come first."

    def __init__(self, classes: Sequence[str], model: Any, metrics: Sequence[Any]) -> None:
        super().__init__(classes)
        model = getattr(model, "module", model)  # a test-time augmentation wrapper
        # The metric's rule for a positive prediction comes first, because it gives the scores in the log.
        rules = [metric for metric in metrics if isinstance(metric, MultiLabelMetric)]
        rules += [model.head] if has_multi_label_head(model) else []
        self.is_multi_label = bool(rules)
        self.threshold: float | None = rules[0].thr if rules else None
        self.top_count: int = rules[0].topk if rules else 1

    def add_samples(self, samples: Sequence[Any]) -> None:
        first = samples[0]
        if not (hasattr(first, "pred_score") and (hasattr(first, "gt_label") or hasattr(first, "gt_score"))):
            return
        scores = torch.stack([sample.pred_score for sample in samples]).cpu().float().nan_to_num()
        class_count = scores.shape[1]
        self.classes += map(str, range(len(self.classes), class_count))
        if self.threshold is None:
            predictions = scores.topk(self.top_count).indices.tolist()
        else:
            predictions = _list_positives(scores >= self.threshold)
        for sample, labels, predicted, row in zip(
            samples, _list_labels(samples), predictions, scores.numpy(), strict=True
        ):
            if all(0 <= label < class_count for label in labels):  # -1 marks an unlabeled image
                self._add_sample(str(getattr(sample, "img_path", "")), set(labels), set(predicted), row)

    def _add_sample(self, path: str, labels: set[int], predicted: set[int], scores: np.ndarray) -> None:
        missed, extra, no_class = labels - predicted, predicted - labels, len(self.classes)
        pairs = [(label, label) for label in labels & predicted]
        if len(missed) == len(extra) == 1:
            pairs.append((min(missed), min(extra)))
        else:
            pairs += [(label, no_class) for label in missed] + [(no_class, label) for label in extra]
        self.pair_counts.update(pairs)
        error = float(sum(1 - scores[label] for label in missed) + sum(scores[label] for label in extra))
        if self.is_among_worst(error, path):
            names = [self.classes[label] for label in sorted(labels)]
            ranked = sorted(predicted, key=lambda label: -scores[label])
            entries = [f"{self.classes[label]} ({scores[label]:.2f})" for label in ranked]
            self.merge({}, [SampleError(error, path, _join_labels(names), _join_labels(entries))])

    def compute_scores(self, dataset: Any) -> ClassScores | None:
        if not self.pair_counts:
            return None
        correct, labeled, predicted = self.count_by_class()
        columns = {
            "F1": compute_ratios(2 * correct, labeled + predicted),
            "Precision": compute_ratios(correct, predicted),
            "Recall": compute_ratios(correct, labeled),
        }
        if not (self.is_multi_label or any(len(self.classes) in pair for pair in self.pair_counts)):
            return ClassScores(
                columns, 100, "Scores are in percent. Recall is the top-1 accuracy within the class."
            )
        rule = f"among the top {self.top_count}" if self.threshold is None else f"at least {self.threshold}"
        description = (
            f"Scores are in percent. A class is predicted if its probability is {rule}. One missed and one "
            "extra class in an image count as a confusion; other errors count under “none”."
        )
        return ClassScores(columns, 100, description, "none")


def _list_labels(samples: Sequence[Any]) -> list[list[int]]:
    """Return the positive labels of each sample, with one device-to-host copy."""
    if not hasattr(samples[0], "gt_label"):
        return _list_positives(torch.stack([sample.gt_score for sample in samples]).cpu() >= 0.5)
    labels = [sample.gt_label for sample in samples]
    values = iter(torch.cat(labels).long().tolist())
    return [list(islice(values, sample_labels.numel())) for sample_labels in labels]


def _list_positives(is_positive: torch.Tensor) -> list[list[int]]:
    return [np.flatnonzero(row).tolist() for row in is_positive.numpy()]


def _join_labels(entries: Sequence[str]) -> str:
    omitted_count = len(entries) - _MAX_LISTED_LABELS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(entries[:_MAX_LISTED_LABELS]) + suffix or "none"
