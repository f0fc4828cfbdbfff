"""Forward passes of mmseg's necks and heads with a lower peak memory, for CPU inference."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models import FPN, FPNHead, UPerHead
from torch import Tensor, nn

from ...utils.heap import release_freed_memory

_CHANNELS_PER_CHUNK = 256


def reduce_activation_memory(model: nn.Module, *, supports_channels_last: bool) -> None:
    """Rewrite the necks and heads with the largest activations, in place. Only the rounding changes."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if type(module) is UPerHead and type(module.fpn_bottleneck.conv) is nn.Conv2d:
            module._forward_feature = partial(_compute_upernet_features, module)
        elif type(module) is FPNHead:
            module.forward = partial(_forward_fpn_head, module)
        elif type(module) is FPN and supports_channels_last and _has_one_output_per_input(module):
            module.forward = partial(_forward_fpn, module)


def _has_one_output_per_input(neck: Any) -> bool:
    return (
        len(neck.lateral_convs) == neck.num_outs == neck.num_ins and "scale_factor" not in neck.upsample_cfg
    )


def _to_channels_last(features: Tensor) -> Tensor:
    """Convert `features` to channels-last, which oneDNN convolves without copying the input and output."""
    return features.contiguous(memory_format=torch.channels_last)


def _forward_fpn(neck: Any, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Run FPN one level at a time from the coarsest, with in-place sums."""
    outputs: list[Tensor] = []
    for index in reversed(range(len(features))):
        projected = neck.lateral_convs[index](_to_channels_last(features[index]))
        if not outputs:
            lateral = projected
        else:
            lateral = F.interpolate(lateral, projected.shape[2:], **neck.upsample_cfg).add_(projected)
        del projected
        outputs.insert(0, neck.fpn_convs[index](lateral))
    return tuple(outputs)


def _forward_fpn_head(head: Any, features: Sequence[Tensor]) -> Tensor:
    """Run FPNHead with the levels summed in place."""
    features = head._transform_inputs(features)
    total = head.scale_heads[0](features[0]).clone()
    for scale_head, feature in zip(head.scale_heads[1:], features[1:], strict=False):
        level = scale_head(feature)
        if level.shape != total.shape:
            level = F.interpolate(level, total.shape[2:], mode="bilinear", align_corners=head.align_corners)
        total += level
        del level  # before the next one is allocated
    return head.cls_seg(total)


def _compute_upernet_features(head: Any, features: Sequence[Tensor]) -> Tensor:
    """Run UPerHead without its concatenation: conv(cat(x_i), cat(w_i)) = sum of conv(x_i, w_i)."""
    features, bottleneck = list(map(_to_channels_last, head._transform_inputs(features))), head.fpn_bottleneck
    resize = partial(F.interpolate, mode="bilinear", align_corners=head.align_corners)
    levels = [head.psp_forward(features)]
    lateral = levels[0]
    for index in reversed(range(len(features) - 1)):
        lateral = resize(lateral, features[index].shape[2:]).add_(head.lateral_convs[index](features[index]))
        levels.insert(0, head.fpn_convs[index](lateral))
    del lateral
    size = levels[0].shape[2:]
    total = torch.zeros_like(levels[0], dtype=torch.float32)
    for weight in bottleneck.conv.weight.chunk(len(levels), dim=1):
        chunks = (tensor.split(_CHANNELS_PER_CHUNK, dim=1) for tensor in (levels.pop(0), weight))
        for channels, channel_weight in zip(*chunks, strict=True):
            total += F.conv2d(resize(channels, size), channel_weight, padding=1)
            release_freed_memory()
    del channels
    if bottleneck.conv.bias is not None:
        total += bottleneck.conv.bias[:, None, None]
    total = bottleneck.norm(total) if bottleneck.with_norm else total
    return bottleneck.activate(total) if bottleneck.with_activation else total
