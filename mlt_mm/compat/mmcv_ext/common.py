"""Helpers for the fallback ops."""

from typing import NoReturn

import torch
from torch import Tensor


def cast_to_full_precision(first: Tensor, *others: Tensor) -> list[Tensor]:
    """Cast to float32, or float64 if `first` is: torchvision has no bfloat16 or mixed-dtype kernels."""
    dtype = torch.promote_types(first.dtype, torch.float32)
    return [tensor.to(dtype) for tensor in (first, *others)]


def disable_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def raise_unsupported_op(op: str) -> NoReturn:
    raise NotImplementedError(
        f"{op} needs compiled mmcv. Without it, mlt-mm supplies NMS, average RoIAlign, the sigmoid focal "
        "loss, deformable attention and deformable convolution. "
        "Replace mmcv-lite with a compiled mmcv 2.1.0 (see docs/install.md)."
    )
