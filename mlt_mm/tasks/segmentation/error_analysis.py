"""The errors of a segmentor."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from ...data.label_values import DEFAULT_IGNORE_INDEX
from ...metrics.segmentation import IoUMetric, compute_confusion_matrix
from ..error_analysis import THUMBNAIL_SIZE, ClassScores, ErrorAnalysis, SampleError, compute_ratios
from ..palette import build_palette, get_label_name
from .drawing import draw_label_map


class SegmentationAnalysis(ErrorAnalysis):
    ranking_description = "The largest fractions of wrong pixels come first. Ignored pixels have no color."

    def __init__(self, classes: Sequence[str], model: Any, metrics: Sequence[Any]) -> None:
        super().__init__(classes)
        self.metric = next((metric for metric in metrics if hasattr(metric, "ignore_index")), None)
        self.ignore_index = self.metric.ignore_index if self.metric else DEFAULT_IGNORE_INDEX

    def add_samples(self, samples: Sequence[Any]) -> None:
        # The loop runs the metric before the hooks. A subclass may count something else.
        matrices = self.metric.batch_matrices if type(self.metric) is IoUMetric else []
        for index, sample in enumerate(samples):
            if "gt_sem_seg" in sample and "pred_sem_seg" in sample and self.classes:
                predicted = sample.pred_sem_seg.data
                predicted = predicted.reshape(predicted.shape[-2:])
                labels = sample.gt_sem_seg.data[0].to(predicted.device)
                if matrices:
                    matrix = matrices[index]
                else:
                    matrix = compute_confusion_matrix(predicted, labels, len(self.classes), self.ignore_index)
                self._add_sample(str(sample.get("img_path", "")), labels, predicted, matrix.numpy().copy())

    def _add_sample(
        self, path: str, labels: torch.Tensor, predicted: torch.Tensor, matrix: np.ndarray
    ) -> None:
        rows, columns = np.divmod(np.flatnonzero(matrix > 0), len(matrix))
        pairs = zip(rows.tolist(), columns.tolist(), strict=True)
        pair_counts = dict(zip(pairs, matrix[rows, columns].tolist(), strict=True))
        labeled = matrix[:-1]
        error = float((labeled.sum() - labeled.trace()) / max(labeled.sum(), 1))
        self.merge(pair_counts, [])
        if self.is_among_worst(error, path):
            np.fill_diagonal(labeled, 0)
            label, predicted_label = (
                get_label_name(int(index), self.classes) for index in divmod(labeled.argmax(), len(matrix))
            )
            labels = labels.int().masked_fill(labels == self.ignore_index, len(self.classes))
            text = f"{error:.1%} of the pixels wrong; most often {label} as {predicted_label}"
            content = [self._encode_png(labels), self._encode_png(predicted)]
            self.merge({}, [SampleError(error, path, "", text, content)])

    def _encode_png(self, labels: torch.Tensor) -> np.ndarray:
        """Return a subsampled PNG of `labels`, which keeps the message to rank 0 small."""
        step = max(max(labels.shape) // THUMBNAIL_SIZE, 1)
        subsampled = labels[step // 2 :: step, step // 2 :: step] if min(labels.shape) >= step else labels
        return cv2.imencode(".png", subsampled.int().cpu().numpy().astype(np.uint16))[1]

    def compute_scores(self, dataset: Any) -> ClassScores | None:
        if not self.pair_counts:
            return None
        correct, labeled, predicted = self.count_by_class()
        columns = {
            "IoU": compute_ratios(correct, labeled + predicted - correct),
            "Precision": compute_ratios(correct, predicted),
            "Recall": compute_ratios(correct, labeled),
        }
        has_unknown_labels = any(len(self.classes) in pair for pair in self.pair_counts)
        description = "Scores are in percent, over all images. The log calls the recall Acc."
        palette = build_palette(len(self.classes))
        return ClassScores(columns, 100, description, "no class" if has_unknown_labels else None, palette)

    def draw(self, image: np.ndarray, sample: SampleError) -> list[Image.Image]:
        label_maps = (
            cv2.resize(
                cv2.imdecode(png, cv2.IMREAD_UNCHANGED),  # type: ignore[arg-type]
                image.shape[1::-1],
                interpolation=cv2.INTER_NEAREST_EXACT,
            )
            for png in sample.content
        )
        palette = build_palette(len(self.classes))
        return [draw_label_map(image, labels, self.classes, palette) for labels in label_maps]
