"""Defers the pasting of instance masks. mmdet's bitmaps take 2.4 GB for 100 masks at 24 megapixels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmdet.models.roi_heads import FCNMaskHead
from torch import Tensor

from ...utils.lazy_tensor import LazyTensor
from .box_masks import BoxMask, BoxMaskList

_MAX_GPU_PIXELS = 64_000_000  # up to this total, a GPU uses mmdet's batched pasting


def defer_mask_pasting(model: Any, *, always_binary: bool = False) -> None:
    """Make the R-CNN mask heads of `model` return lazy bitmaps, whose source is a BoxMaskList.

    With a negative `mask_thr_binary`, mmdet returns probabilities from 0 to 255. `always_binary` thresholds
    them at 128 instead.
    """
    for module in model.modules():
        if getattr(type(module), "_predict_by_feat_single", None) is FCNMaskHead._predict_by_feat_single:
            module._predict_by_feat_single = partial(_predict_masks, module, always_binary)


def create_lazy_bitmaps(masks: Sequence[BoxMask], device: torch.device) -> Tensor:
    shape = len(masks), *masks[0].image_shape
    return LazyTensor(
        partial(BoxMaskList.to_bitmaps, device=device), BoxMaskList(masks), shape, torch.bool, device
    )


def _predict_masks(
    head: Any,
    always_binary: bool,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    img_meta: dict[str, Any],
    rcnn_test_cfg: Any,
    rescale: bool = False,
    activate_map: bool = False,
) -> Tensor:
    """Replace FCNMaskHead._predict_by_feat_single, which also rescales `bboxes` in place."""
    height, width = map(int, img_meta["ori_shape"][:2])
    threshold = rcnn_test_cfg.mask_thr_binary
    threshold = 128 / 255 if always_binary and threshold < 0 else threshold
    is_fast_in_mmdet = not bboxes.is_cpu and len(bboxes) * height * width <= _MAX_GPU_PIXELS
    if is_fast_in_mmdet or threshold <= 0 or not rescale or bboxes.dtype != torch.float32:
        return FCNMaskHead._predict_by_feat_single(
            head, mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
        )
    bboxes /= bboxes.new_tensor(img_meta["scale_factor"]).repeat(1, 2)
    predictions = torch.as_tensor(mask_preds, device=bboxes.device).detach()
    selected = (
        predictions[:, 0]
        if head.class_agnostic
        else predictions[torch.arange(len(labels), device=labels.device), labels]
    )
    probabilities = (selected if activate_map else selected.sigmoid()).float().contiguous().cpu().numpy()
    boxes = bboxes.detach().cpu().numpy().copy()
    # mmdet pastes one pixel around the box on a CPU. Elsewhere it pastes all: up to half a cell around it.
    margins = (
        1 + (not bboxes.is_cpu) * (boxes[:, 2:] - boxes[:, :2]).max(1) / min(probabilities.shape[1:]) / 2
    )
    masks = [
        BoxMask(mask, box, margin, threshold, (height, width))
        for mask, box, margin in zip(probabilities, boxes, margins.tolist(), strict=True)
    ]
    return create_lazy_bitmaps(masks, bboxes.device)
