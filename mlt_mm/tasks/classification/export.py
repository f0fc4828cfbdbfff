"""ONNX export of classifiers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..export import DynamicAxes, ExportNetwork, PreprocessorSettings, create_unsupported_model_error
from ..pipeline import get_builtin_type_name
from ..trained_model import TrainedModel
from .prediction import has_multi_label_head


class ClassifierNetwork(ExportNetwork):
    task = "classification"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.is_multi_label = has_multi_label_head(model)
        self.threshold: Any = model.head.thr if self.is_multi_label else None
        # The head's `thr` takes precedence over its `topk`.
        self.top_k = model.head.topk if self.is_multi_label and self.threshold is None else None

    @property
    def agreement_name(self) -> str:
        return "overlap of labels" if self.is_multi_label else "equal labels"

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return (self.model(images, mode="tensor"),)

    def get_output_axes(self, output_count: int) -> DynamicAxes:
        return {"logits": {0: "batch"}}

    def get_metadata(self, trained: TrainedModel) -> dict[str, Any]:
        return {
            "classes": trained.classes,
            "palette": trained.palette,
            "multi_label": self.is_multi_label,
            "threshold": self.threshold,
            "top_k": self.top_k,
        }

    def compute_agreement(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Return the mean Jaccard index of the predicted label sets. True negatives would hide errors."""
        if not self.is_multi_label:
            return float(np.mean(actual.argmax(1) == expected.argmax(1)))
        logits = torch.from_numpy(np.stack([actual, expected]))
        if self.top_k is None:
            is_predicted = logits.sigmoid() >= self.threshold
        else:
            indices = logits.topk(self.top_k).indices
            is_predicted = torch.zeros_like(logits, dtype=torch.bool).scatter_(2, indices, True)
        intersections, unions = is_predicted.all(0).sum(1), is_predicted.any(0).sum(1)
        return torch.where(unions > 0, intersections / unions, 1).mean().item()


def build_export_network(model: Any, source: str) -> ExportNetwork:
    if type(model).__name__ != "ImageClassifier" or not model.with_head:
        raise create_unsupported_model_error(model, source)
    return ClassifierNetwork(model)


def get_preprocessor_settings(preprocessor: Any) -> PreprocessorSettings | None:
    if get_builtin_type_name(preprocessor) != "ClsDataPreprocessor":
        return None
    return PreprocessorSettings(preprocessor.to_rgb, preprocessor.pad_size_divisor, preprocessor.pad_value)
