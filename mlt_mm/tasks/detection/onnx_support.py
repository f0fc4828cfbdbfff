"""Decides whether onnx_heads.py computes the same function as a detector's own prediction code."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmcv.ops import RoIAlign
from mmdet.models import (
    BBoxHead,
    FCNMaskHead,
    RPNHead,
    SingleRoIExtractor,
    SingleStageDetector,
    StandardRoIHead,
    TwoStageDetector,
)
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.task_modules import DeltaXYWHBBoxCoder, DistancePointBBoxCoder

_PREDICTION_METHODS = ("predict", "predict_by_feat", "_predict_by_feat_single", "_bbox_post_process")


def find_unsupported_part(model: Any) -> str | None:
    """Return the name of the first component or setting of `model` that cannot be exported."""
    if _has_prediction_code_of(model, SingleStageDetector):
        return next(_check_dense_head(model.bbox_head, BaseDenseHead), None)
    if _has_prediction_code_of(model, TwoStageDetector) and model.with_rpn:
        return next(_check_two_stage_detector(model), None)
    return type(model).__name__


def _has_prediction_code_of(module: Any, base: type) -> bool:
    return isinstance(module, base) and all(
        getattr(type(module), name) is getattr(base, name)
        for name in _PREDICTION_METHODS
        if hasattr(base, name)
    )


def _check_dense_head(head: Any, base: type) -> Iterator[str]:
    if not (_has_prediction_code_of(head, base) and getattr(head, "use_sigmoid_cls", False)):
        yield type(head).__name__
    if getattr(head.loss_cls, "custom_cls_channels", False):
        yield type(head.loss_cls).__name__
    yield from _check_coder(head.bbox_coder)
    yield from _check_test_cfg(head.test_cfg, "nms_pre", "max_per_img")
    # A one-stage head measures it in pixels of the original image, whose size the graph does not know.
    if base is BaseDenseHead and head.test_cfg.get("min_bbox_size", 0) > 0:
        yield f"min_bbox_size={head.test_cfg.min_bbox_size}"


def _check_two_stage_detector(model: Any) -> Iterator[str]:
    roi_head = model.roi_head
    if type(roi_head) is not StandardRoIHead or roi_head.with_shared_head:
        yield type(getattr(roi_head, "shared_head", roi_head)).__name__
    yield from _check_dense_head(model.rpn_head, RPNHead)
    head, extractors = roi_head.bbox_head, [roi_head.bbox_roi_extractor]
    if not (_has_prediction_code_of(head, BBoxHead) and head.with_reg):
        yield type(head).__name__
    if head.custom_cls_channels:
        yield type(head.loss_cls).__name__
    yield from _check_coder(head.bbox_coder)
    yield from _check_test_cfg(roi_head.test_cfg, "max_per_img")
    if roi_head.with_mask:
        extractors.append(roi_head.mask_roi_extractor)
        if not _has_prediction_code_of(roi_head.mask_head, FCNMaskHead):
            yield type(roi_head.mask_head).__name__
    for extractor in extractors:
        if type(extractor) is not SingleRoIExtractor:
            yield type(extractor).__name__
        for layer in extractor.roi_layers:
            if type(layer) is not RoIAlign or layer.pool_mode != "avg":
                yield repr(layer)


def _check_coder(coder: Any) -> Iterator[str]:
    if type(coder) not in (DeltaXYWHBBoxCoder, DistancePointBBoxCoder) or coder.use_box_type:
        yield type(coder).__name__


def _check_test_cfg(cfg: Mapping[str, Any] | None, *count_keys: str) -> Iterator[str]:
    cfg = cfg or {}
    nms = dict(cfg.get("nms") or {})
    if nms.get("type", "nms") != "nms" or nms.keys() - {"type", "split_thr"} != {"iou_threshold"}:
        yield f"nms={nms}"
    yield from (f"{key}={cfg.get(key)}" for key in count_keys if cfg.get(key, 0) < 1)
