"""The result of a classifier for one image."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..prediction import MIN_SCORE, Prediction
from ..trained_model import TrainedModel
from .drawing import draw_class_captions


@dataclass(eq=False, kw_only=True)
class Classification(Prediction):
    task = "classification"
    default_batch_size = 16
    max_pixels_in_flight = 13_000_000
    has_large_activations = False

    scores: np.ndarray  # one for each class
    labels: np.ndarray  # the predicted labels by descending score: any number if `is_multi_label`, else one
    is_multi_label: bool = False

    @staticmethod
    def infer(trained: TrainedModel, batch: dict[str, Any]) -> list[dict[str, Any]]:
        samples, is_multi_label = trained.model.test_step(batch), has_multi_label_head(trained.model)
        results = []
        score_rows = torch.stack([sample.pred_score for sample in samples]).cpu().numpy()
        for sample, scores in zip(samples, score_rows, strict=True):
            labels = sample.pred_label.cpu().numpy() if is_multi_label else scores.argmax(keepdims=True)
            labels = labels[np.argsort(-scores[labels], kind="stable")]
            results.append({"scores": scores, "labels": labels, "is_multi_label": is_multi_label})
        return results

    @property
    def label(self) -> int:
        return int(self.scores.argmax())

    def top(self, count: int = 5) -> list[dict[str, Any]]:
        """Return the label, name and score of the `count` classes with the highest scores."""
        return self._describe_labels(np.argsort(-self.scores, kind="stable")[:count])

    def to_json(self) -> dict[str, Any]:
        record = super().to_json() | {"top": self.top()}
        return record | ({"labels": self._describe_labels(self.labels)} if self.is_multi_label else {})

    def draw(self, min_score: float = MIN_SCORE) -> Image.Image:
        entries = self._describe_labels(self.labels) if self.is_multi_label else self.top(3)
        captions = [
            (f"{entry['score']:.2f} {entry['name']}", self.palette[entry["label"]]) for entry in entries
        ]
        return draw_class_captions(self.image, captions)

    def _describe_labels(self, labels: np.ndarray) -> list[dict[str, Any]]:
        return [self._describe_label(label) | {"score": float(self.scores[label])} for label in labels]


def has_multi_label_head(model: Any) -> bool:
    from mmpretrain.models import MultiLabelClsHead  # this module must be importable without mmpretrain

    return isinstance(getattr(model, "head", None), MultiLabelClsHead)
