"""ONNX export of segmentors."""

from typing import Any

import numpy as np
import torch
from mmseg.models.utils import Upsample
from torch import Tensor, nn

from ...utils.errors import UsageError
from ..export import (
    IMAGE_AXES,
    DynamicAxes,
    ExportNetwork,
    PreprocessorSettings,
    create_unsupported_model_error,
)
from ..pipeline import get_builtin_type_name
from ..trained_model import TrainedModel
from .prediction import list_mask_values


class SegmentorNetwork(ExportNetwork):
    task = "segmentation"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.threshold = model.decode_head.threshold if model.out_channels == 1 else None

    @property
    def agreement_name(self) -> str:
        return "equal pixels"

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return (self.model.encode_decode(images, [{"img_shape": images.shape[2:]}]),)

    def get_output_axes(self, output_count: int) -> DynamicAxes:
        return {"logits": IMAGE_AXES}

    def get_metadata(self, trained: TrainedModel) -> dict[str, Any]:
        return {
            "classes": trained.classes,
            "palette": trained.palette,
            "mask_values": list_mask_values(trained).tolist(),
            "align_corners": self.model.align_corners,
            "threshold": self.threshold,
        }

    def get_exportable_module(self, module: Any) -> nn.Module | None:
        # mmseg's Upsample converts the output size to Python integers, which become constants in a trace.
        if type(module) is Upsample:
            return nn.Upsample(module.size, module.scale_factor, module.mode, module.align_corners)
        return None

    def compute_agreement(self, actual: np.ndarray, expected: np.ndarray) -> float:
        return float(np.mean(self._compute_labels(actual) == self._compute_labels(expected)))

    def _compute_labels(self, logits: np.ndarray) -> np.ndarray:
        if self.threshold is None:
            return logits.argmax(1)
        return torch.from_numpy(logits).sigmoid().numpy() > self.threshold


def build_export_network(model: Any, source: str) -> ExportNetwork:
    if type(model).__name__ != "EncoderDecoder":
        raise create_unsupported_model_error(model, source)
    if (model.test_cfg or {}).get("mode") == "slide":
        raise UsageError(
            f"The config of {source} tests in sliding windows, but the exported graph processes each image "
            "whole, which gives different predictions. Pass --config with model.test_cfg.mode='whole', and "
            "crop the windows in your own code if you need them."
        )
    return SegmentorNetwork(model)


def get_preprocessor_settings(preprocessor: Any) -> PreprocessorSettings | None:
    if get_builtin_type_name(preprocessor) != "SegDataPreProcessor":
        return None
    test_cfg = preprocessor.test_cfg or {}
    if test_cfg.get("size"):  # the metadata cannot describe padding to a fixed size
        return None
    return PreprocessorSettings(
        preprocessor.channel_conversion, test_cfg.get("size_divisor"), preprocessor.pad_val
    )
