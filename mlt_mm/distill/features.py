"""Feature distillation: training a backbone to predict a teacher's feature maps, without labels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from .teacher import FeatureLevel, Teacher, denormalize_to_rgb

_PROBE_SIZE = 64


class Projection(nn.Module):
    """A linear projection from a student stage to the channels and resolution of a teacher feature map."""

    def __init__(self, in_channels: int, stride: int, target: FeatureLevel) -> None:
        super().__init__()
        self.stride = target.stride
        self.pool_factor = max(target.stride // stride, 1)
        # A lower-resolution stage predicts each teacher position that it covers, through a pixel shuffle.
        self.upscale_factor = max(stride // target.stride, 1)
        self.linear = nn.Conv2d(in_channels, target.channels * self.upscale_factor**2, 1)
        nn.init.trunc_normal_(self.linear.weight, std=0.02)

    def forward(self, x: Tensor, image_size: Sequence[int]) -> Tensor:
        x = F.pixel_shuffle(
            self.linear(F.avg_pool2d(x, self.pool_factor, ceil_mode=True)), self.upscale_factor
        )
        height, width = (math.ceil(side / self.stride) for side in image_size)
        return x[:, :, :height, :width]


class FeatureDistiller(BaseModel):
    """A backbone with one projection per feature map, trained to match the teacher's feature maps.

    Args:
        backbone: The student. `--pretrained` finds it in this model's checkpoints.
        teacher: The arguments of `Teacher`.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        teacher: dict[str, Any],
        data_preprocessor: dict[str, Any] | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__({"type": "mmpretrain.ClsDataPreprocessor", **(data_preprocessor or {})}, init_cfg)
        self.backbone = MODELS.build(backbone)
        self.teacher = Teacher(**teacher)
        with torch.no_grad():
            feature_maps = self.backbone.eval()(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
        self.strides = [_PROBE_SIZE // feature_map.shape[2] for feature_map in feature_maps]
        self.levels = self.teacher.select_levels(self.strides)
        self.projections = nn.ModuleList(
            Projection(feature_map.shape[1], stride, level)
            for feature_map, stride, level in zip(feature_maps, self.strides, self.levels, strict=True)
        )
        self.train()

    @property
    def teacher_identity(self) -> dict[str, str]:
        return self.teacher.identity

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor") -> Any:
        if mode == "tensor":
            return self.backbone(inputs)
        if mode != "loss":
            raise ValueError(f"A distilled backbone has no mode {mode!r}. Fine-tune it, with --pretrained.")
        targets = self.teacher.extract_features(
            denormalize_to_rgb(inputs, self.data_preprocessor), self.levels
        )
        stages = zip(self.strides, self.projections, self.backbone(inputs), targets, strict=True)
        return {
            f"loss_stride{stride}": compute_feature_loss(projection(features, inputs.shape[2:]), target)
            for stride, projection, features, target in stages
        }


def compute_feature_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the smooth L1 loss between two feature maps.

    `target` is standardized at each position, so that all stages and teachers have the same scale.
    """
    target = target.float()
    if target.shape != prediction.shape:  # the teacher has a fixed input size, or rounds sizes down
        target = F.interpolate(target, prediction.shape[2:], mode="bilinear", antialias=True)
    target = F.layer_norm(target.movedim(1, -1), target.shape[1:2])
    return F.smooth_l1_loss(prediction.float().movedim(1, -1), target)
