"""The operations that both detectors and segmentors must keep in float32 under autocast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmcv.ops import DeformConv2d, ModulatedDeformConv2d, MultiScaleDeformableAttention
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from .base import to_float32


class Float32OpsHook(Hook):
    """Keeps deformable ops, and the losses of heads with Hungarian matching, in float32.

    mmcv casts sampling positions to the dtype of the values. In bfloat16 that moves them by up to 1/512 of
    the image, and its compiled ops do not support bfloat16. Mask2Former's matching cost sums 12,544 points.
    """

    def before_run(self, runner: Runner) -> None:
        for module in runner.model.modules():
            if isinstance(module, MultiScaleDeformableAttention):
                module.value_proj.register_forward_hook(_cast_output_to_float32)
            elif isinstance(module, DeformConv2d | ModulatedDeformConv2d):
                module.forward = partial(_call_in_float32, module.forward)
            elif _uses_hungarian_matching(module):
                module.loss_by_feat = partial(_call_in_float32, module.loss_by_feat)


def _uses_hungarian_matching(module: nn.Module) -> bool:
    """Compare by class name, because a segmentor may run without mmdet."""
    assigner_type = type(getattr(module, "assigner", None))
    return "Hungarian" in assigner_type.__name__ and hasattr(module, "loss_by_feat")


def _cast_output_to_float32(module: nn.Module, inputs: Any, output: Any) -> Any:
    return to_float32(output)


def _call_in_float32(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(get_device(), enabled=False):
        return function(*to_float32(args), **to_float32(kwargs))
