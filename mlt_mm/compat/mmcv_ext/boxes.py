"""NMS and RoIAlign, implemented with torchvision."""

import torch
import torchvision
from torch import Tensor

from .common import cast_to_full_precision, raise_unsupported_op

_AVERAGE_POOLING = 1


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    # An offset of 1 means that a box includes its last pixel.
    boxes = torch.cat([boxes[:, :2].float(), boxes[:, 2:].float() + offset], dim=1)
    return torchvision.ops.nms(boxes, scores.float(), iou_threshold)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        raise_unsupported_op("RoIAlign with pool_mode='max'")
    size = (aligned_height, aligned_width)
    features, rois = cast_to_full_precision(features, rois)
    output.copy_(torchvision.ops.roi_align(features, rois, size, spatial_scale, sampling_ratio, aligned))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    grad_output, rois = cast_to_full_precision(grad_output, rois)
    sizes = (aligned_height, aligned_width, *grad_input.shape)
    backward = torch.ops.torchvision._roi_align_backward
    grad_input.copy_(backward(grad_output, rois, spatial_scale, *sizes, sampling_ratio, aligned))
