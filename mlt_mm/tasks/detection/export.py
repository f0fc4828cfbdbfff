"""ONNX export of whole detectors, with box decoding, NMS and masks."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.model import stack_batch
from torch import Tensor

from ...utils.errors import UsageError
from ..export import TOLERANCE, DynamicAxes, ExportNetwork, OutputMismatchError, PreprocessorSettings
from ..pipeline import get_builtin_type_name
from ..trained_model import TrainedModel
from .matching import compute_detection_errors, compute_tie_fraction, find_shared_detections
from .onnx_heads import predict_dense, predict_masks, predict_two_stage
from .onnx_ops import REJECTED
from .onnx_support import find_unsupported_part

_OUTPUT_NAMES = ("boxes", "scores", "labels", "batch_indices", "masks")
_OUTPUT_LAYER_WEIGHT = re.compile(r"_head\.\w+_(cls|reg|centerness|logits)(\.\d+)?\.weight$")
# Rounding decides between candidates that nearly tie in score, or whose IoU nearly equals the NMS threshold.
_MAX_UNMATCHED_FRACTION = 0.05


class DetectorNetwork(ExportNetwork):
    task = "detection"
    partial_export_advice = "Pass --backbone-and-neck to export only the backbone and the neck."
    pads_input = True  # boxes are clipped to the size before padding
    max_verification_attempts = 3
    # A trained detector finds nothing in random inputs, unless every score passes the threshold.
    verification_constants = ({}, {"score_threshold": 0.0})

    score_threshold: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.is_two_stage = hasattr(model, "roi_head")
        self.test_cfg = (model.roi_head if self.is_two_stage else model.bbox_head).test_cfg
        self.register_buffer("score_threshold", torch.tensor(float(self.test_cfg.get("score_thr", 0))))
        # With a negative threshold, mmdet returns probabilities from 0 to 255, which predict cuts at 128.
        threshold = self.test_cfg.get("mask_thr_binary", -1)
        self.mask_threshold = threshold if threshold >= 0 else 128 / 255

    @property
    def agreement_name(self) -> str:
        return "matching detections"

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        model, (height, width) = self.model, torch._shape_as_tensor(images)[2:].unbind()
        divisor = model.data_preprocessor.pad_size_divisor
        padding: Any = (0, -width % divisor, 0, -height % divisor)
        features = model.extract_feat(F.pad(images, padding, value=float(model.data_preprocessor.pad_value)))
        bounds = torch.stack([width, height, width, height]).float()
        if self.is_two_stage:
            candidates = predict_two_stage(model, features, bounds, self.score_threshold)
        else:
            candidates = predict_dense(model.bbox_head, features, bounds, self.score_threshold)
        batch_indices, ranks = (candidates[1] > REJECTED).nonzero().unbind(1)
        rows = batch_indices * candidates[1].shape[1] + ranks
        boxes, scores, labels = (values.flatten(0, 1)[rows] for values in candidates)
        if not model.with_mask:
            return boxes, scores, labels, batch_indices
        masks = predict_masks(model.roi_head, features, boxes, labels, batch_indices)
        return boxes, scores, labels, batch_indices, masks

    def get_output_axes(self, output_count: int) -> DynamicAxes:
        return {name: {0: "detections"} for name in _OUTPUT_NAMES[:output_count]}

    def get_metadata(self, trained: TrainedModel) -> dict[str, Any]:
        mask_entries = {"mask_threshold": self.mask_threshold} if self.model.with_mask else {}
        return {"classes": trained.classes, "palette": trained.palette, **mask_entries}

    def list_float_weights(self) -> list[str]:
        """Return those of the output layers. High logits are rare, so a calibrated range would clip them."""
        return [name for name, _ in self.named_parameters() if _OUTPUT_LAYER_WEIGHT.search(name)]

    def compute_reference(self, images: Tensor, constants: Mapping[str, float]) -> list[Tensor]:
        """Return what mmdet's own `predict` finds in `images`, in the form of the graph's outputs."""
        model, preprocessor, size = self.model, self.model.data_preprocessor, tuple(images.shape[2:])
        inputs = stack_batch(list(images), preprocessor.pad_size_divisor, preprocessor.pad_value)
        meta = {"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)}
        mask_logits: list[Tensor] = []
        with ExitStack() as stack:
            stack.callback(self.test_cfg.update, score_thr=self.test_cfg.get("score_thr", 0))
            if "score_threshold" in constants:
                self.test_cfg.update(score_thr=constants["score_threshold"])
            if model.with_mask:
                stack.enter_context(
                    model.roi_head.mask_head.register_forward_hook(lambda *args: mask_logits.append(args[2]))
                )
            samples = model.predict(inputs, [DetDataSample(metainfo=meta) for _ in images])
        instances = [sample.pred_instances for sample in samples]
        outputs = [torch.cat([part[key] for part in instances]) for key in ("bboxes", "scores", "labels")]
        outputs.append(torch.repeat_interleave(torch.tensor([len(part) for part in instances])))
        if mask_logits:
            channels = 0 if model.roi_head.mask_head.class_agnostic else outputs[2]
            outputs.append(mask_logits[0][torch.arange(len(outputs[2])), channels].sigmoid())
        return outputs

    def compute_error(
        self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], image_side: int
    ) -> float | None:
        if not len(actual[0]) + len(expected[0]):
            return None
        output_count = min(len(actual), len(expected))  # mmdet skips the mask head without detections
        errors = compute_detection_errors(actual[:output_count], expected[:output_count], image_side)
        is_matched = errors <= TOLERANCE
        # In a barely trained model, most scores tie.
        if np.mean(~is_matched) > _MAX_UNMATCHED_FRACTION + compute_tie_fraction(expected[1]) / 2:
            raise OutputMismatchError(f"{np.sum(~is_matched)} of {len(errors)} detections differ from torch")
        return float(errors[is_matched].max())

    def list_agreements(
        self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
    ) -> Sequence[float]:
        return find_shared_detections(actual, expected, self.mask_threshold)


def build_export_network(model: Any, source: str) -> ExportNetwork:
    if part := find_unsupported_part(model):
        raise UsageError(
            f"The detector of {source} cannot be exported whole, because it uses {part}. "
            f"{DetectorNetwork.partial_export_advice}"
        )
    return DetectorNetwork(model)


def get_preprocessor_settings(preprocessor: Any) -> PreprocessorSettings | None:
    if get_builtin_type_name(preprocessor) != "DetDataPreprocessor":
        return None
    is_rgb = preprocessor._channel_conversion
    return PreprocessorSettings(is_rgb, preprocessor.pad_size_divisor, preprocessor.pad_value)
