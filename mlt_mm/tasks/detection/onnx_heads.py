"""mmdet's prediction code for a whole batch, without the data-dependent branches that a trace would freeze.

Each function returns (B, K, 4) boxes and (B, K) scores and labels, by descending score.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from .onnx_ops import REJECTED, apply_nms, compute_sigmoid, gather_boxes, reject_unless, select_top_k

Candidates = tuple[Tensor, Tensor, Tensor]


def predict_dense(head: Any, features: Sequence[Tensor], bounds: Tensor, threshold: Tensor) -> Candidates:
    """Follow `BaseDenseHead.predict`. `bounds` is (width, height, width, height) before padding."""
    cfg, class_count, levels = head.test_cfg, head.cls_out_channels, []
    logit_maps, delta_maps, *factor_maps = head(features)
    for level, priors in enumerate(_generate_priors(head, logit_maps)):
        scores, indices = select_top_k(compute_sigmoid(_flatten_map(logit_maps[level])), cfg.nms_pre)
        is_valid = scores > threshold
        prior_indices = torch.div(indices, class_count, rounding_mode="trunc")
        if factor_maps:  # such as centerness
            scores = scores * compute_sigmoid(_flatten_map(factor_maps[0][level]).gather(1, prior_indices))
        boxes = _decode_level(head, priors, delta_maps[level], prior_indices, bounds)
        scores = _reject_small_boxes(boxes, reject_unless(is_valid, scores), cfg)
        levels.append((boxes, scores, indices - prior_indices * class_count))
    boxes, scores, labels = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    class_scores = reject_unless(labels[:, None] == torch.arange(class_count)[:, None], scores[:, None])
    scores = apply_nms(boxes, class_scores, cfg.nms.iou_threshold, cfg.max_per_img).amax(1)
    scores, indices = select_top_k(scores, cfg.max_per_img)
    return gather_boxes(boxes, indices), scores, labels.gather(1, indices)


def predict_two_stage(
    model: Any, features: Sequence[Tensor], bounds: Tensor, threshold: Tensor
) -> Candidates:
    """Follow `StandardRoIHead.predict_bbox` on the proposals of the RPN."""
    roi_head, cfg = model.roi_head, model.roi_head.test_cfg
    head, class_count = roi_head.bbox_head, roi_head.bbox_head.num_classes
    proposals, proposal_scores = _propose_regions(model.rpn_head, features, bounds)
    batch_size, proposal_count = proposal_scores.shape
    batch_indices = torch.arange(batch_size)[:, None].expand_as(proposal_scores)
    rois = torch.cat([batch_indices[..., None].float(), proposals], 2).flatten(0, 1)
    logits, deltas = head(_extract_roi_features(roi_head.bbox_roi_extractor, features, rois))

    # From here on, each image and class has a row of proposals.
    scores = logits.softmax(1)[:, :-1].reshape(batch_size, proposal_count, class_count).transpose(1, 2)
    scores = reject_unless((scores > threshold) & (proposal_scores[:, None] > REJECTED), scores)
    shape = (batch_size, class_count, proposal_count, 4)
    deltas = deltas.reshape(batch_size, proposal_count, -1, 4).transpose(1, 2).expand(shape)
    boxes = _decode(head.bbox_coder, proposals[:, None].expand(shape), deltas, bounds)
    scores = apply_nms(
        boxes.flatten(0, 1), scores.flatten(0, 1)[:, None], cfg.nms.iou_threshold, cfg.max_per_img
    )
    # Proposal-major order resolves equal scores as mmdet does.
    scores = scores.view(batch_size, class_count, proposal_count).transpose(1, 2).flatten(1)
    scores, indices = select_top_k(scores, cfg.max_per_img)
    return gather_boxes(boxes.transpose(1, 2).flatten(1, 2), indices), scores, indices % class_count


def predict_masks(
    roi_head: Any, features: Sequence[Tensor], boxes: Tensor, labels: Tensor, batch_indices: Tensor
) -> Tensor:
    """Return the (N, height, width) mask probabilities within the (N, 4) `boxes`."""
    # The extra region keeps the head's input from being empty, which int8 calibration cannot measure.
    rois = F.pad(torch.cat([batch_indices[:, None].float(), boxes], 1), (0, 0, 0, 1))
    logits = roi_head.mask_head(_extract_roi_features(roi_head.mask_roi_extractor, features, rois))
    if not roi_head.mask_head.class_agnostic:
        rows = torch.arange(logits.shape[0]) * logits.shape[1] + torch.cat([labels, labels.new_zeros(1)])
        return logits.flatten(0, 1)[rows].sigmoid()[:-1]
    return logits[:, 0].sigmoid()[:-1]


def _propose_regions(head: Any, features: Sequence[Tensor], bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Follow `RPNHead.predict`, which applies NMS to each level separately."""
    cfg, levels = head.test_cfg, []
    logit_maps, delta_maps = head(features)
    for level, priors in enumerate(_generate_priors(head, logit_maps)):
        scores, indices = select_top_k(compute_sigmoid(_flatten_map(logit_maps[level])), cfg.nms_pre)
        boxes = _decode_level(head, priors, delta_maps[level], indices, bounds)
        scores = _reject_small_boxes(boxes, scores, cfg)
        levels.append(
            (boxes, apply_nms(boxes, scores[:, None], cfg.nms.iou_threshold, cfg.max_per_img)[:, 0])
        )
    boxes, scores = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    scores, indices = select_top_k(scores, cfg.max_per_img)
    return gather_boxes(boxes, indices), scores


def _extract_roi_features(extractor: Any, features: Sequence[Tensor], rois: Tensor) -> Tensor:
    """Follow `SingleRoIExtractor.forward`. Each row of `rois` is a batch index and a box."""
    roi_levels = extractor.map_roi_levels(rois, len(extractor.roi_layers))
    rows = [(roi_levels == level).nonzero()[:, 0] for level in range(len(extractor.roi_layers))]
    pooled = [
        torchvision.ops.roi_align(
            feature_map,
            rois[level_rows],
            layer.output_size,
            layer.spatial_scale,
            layer.sampling_ratio,
            layer.aligned,
        )
        for layer, feature_map, level_rows in zip(extractor.roi_layers, features, rows, strict=False)
    ]
    positions = torch.arange(rois.shape[0])
    return torch.cat(pooled)[positions.scatter(0, torch.cat(rows), positions)]


def _generate_priors(head: Any, logit_maps: Sequence[Tensor]) -> list[Tensor]:
    return head.prior_generator.grid_priors([logits.shape[2:] for logits in logit_maps], device="cpu")


def _flatten_map(values: Tensor) -> Tensor:
    """Flatten (B, C, H, W) to (B, H × W × C), which is the order of the priors."""
    return values.permute(0, 2, 3, 1).flatten(1)


def _decode_level(head: Any, priors: Tensor, delta_map: Tensor, indices: Tensor, bounds: Tensor) -> Tensor:
    deltas = _flatten_map(delta_map).reshape(delta_map.shape[0], -1, 4)
    return _decode(head.bbox_coder, priors[indices], gather_boxes(deltas, indices), bounds)


def _decode(coder: Any, priors: Tensor, deltas: Tensor, bounds: Tensor) -> Tensor:
    boxes = coder.decode(priors.flatten(0, -2), deltas.flatten(0, -2)).view_as(deltas)
    return torch.minimum(boxes.clamp(min=0), bounds) if coder.clip_border else boxes


def _reject_small_boxes(boxes: Tensor, scores: Tensor, cfg: Any) -> Tensor:
    if cfg.get("min_bbox_size", -1) < 0:
        return scores
    return reject_unless((boxes[..., 2:] - boxes[..., :2]).amin(2) > cfg.min_bbox_size, scores)
