"""Deformable convolution, v1 and modulated (v2), implemented with torchvision."""

from typing import Any, NamedTuple

import torch
import torchvision  # noqa: F401  (registers its ops)
from torch import Tensor

from .common import cast_to_full_precision, disable_autocast


class _Geometry(NamedTuple):
    """The convolution settings, in torchvision's argument order and with the names of mmcv's v2."""

    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    deformable_group: int

    @classmethod
    def from_v1(cls, settings: dict[str, int]) -> "_Geometry":
        names = ("dH", "dW", "padH", "padW", "dilationH", "dilationW", "group", "deformable_group")
        return cls(*(settings[name] for name in names))

    @classmethod
    def from_v2(cls, settings: dict[str, int]) -> "_Geometry":
        return cls(*(settings[name] for name in cls._fields))


def deform_conv_forward(
    x: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor, **settings: int
) -> None:
    output.copy_(_forward(x, weight, offset, None, None, _Geometry.from_v1(settings)))


def deform_conv_backward_input(
    x: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_x: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **settings: int,
) -> None:
    x_gradient, weight_gradient, offset_gradient, *_ = _backward(
        grad_output, x, weight, offset, None, _Geometry.from_v1(settings)
    )
    grad_x.copy_(x_gradient)
    grad_offset.copy_(offset_gradient)
    # torchvision returns all gradients at once. mmcv also passes this scratch tensor to its next call.
    columns.resize_(weight_gradient.shape).copy_(weight_gradient)


def deform_conv_backward_parameters(
    x: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    *,
    scale: float,
    **settings: int,
) -> None:
    gradient = columns
    if not columns.numel():  # only the weight needs a gradient, which its own values do not affect
        gradient = _backward(grad_output, x, grad_weight, offset, None, _Geometry.from_v1(settings))[1]
    grad_weight.add_(gradient, alpha=scale)


def modulated_deform_conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *,
    with_bias: bool,
    **settings: int,
) -> None:
    output.copy_(_forward(x, weight, offset, mask, bias if with_bias else None, _Geometry.from_v2(settings)))


def modulated_deform_conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *,
    with_bias: bool,
    **settings: int,
) -> None:
    *gradients, bias_gradient = _backward(grad_output, x, weight, offset, mask, _Geometry.from_v2(settings))
    for output, gradient in zip((grad_x, grad_weight, grad_offset, grad_mask), gradients, strict=True):
        output.copy_(gradient)
    if with_bias:
        grad_bias.copy_(bias_gradient)


def _forward(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor | None, geometry: _Geometry
) -> Tensor:
    # Not torchvision's Python function, which would infer the groups from the shapes and not check them.
    with disable_autocast(x):
        operands = _prepare_operands(x, weight, offset, mask, bias)
        return torch.ops.torchvision.deform_conv2d(*operands, *geometry, mask is not None)


def _backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, geometry: _Geometry
) -> Any:
    """Return the gradients of x, the weight, the offset, the mask and the bias."""
    with disable_autocast(x):
        operands = _prepare_operands(x, weight, offset, mask, None)
        backward = torch.ops.torchvision._deform_conv2d_backward
        gradients = backward(grad_output.to(operands[0].dtype), *operands, *geometry, mask is not None)
    _drop_gradient_outside(gradients[2], operands[2], weight.shape[2:], geometry)
    return gradients


def _prepare_operands(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    mask = x.new_zeros(len(x), 1) if mask is None else mask
    bias = x.new_zeros(len(weight)) if bias is None else bias
    return [tensor.contiguous() for tensor in cast_to_full_precision(x, weight, offset, mask, bias)]


def _drop_gradient_outside(gradient: Tensor, offset: Tensor, kernel: torch.Size, geometry: _Geometry) -> None:
    """Zero `gradient` for samples at or before row or column -1, as mmcv does.

    The interpolation is not differentiable at -1, where torchvision returns the one-sided slope. Offsets
    start at zero, so a padded layer's first step samples exactly there.
    """

    def compute_tap_positions(axis: int, stride: int, pad: int, dilation: int) -> Tensor:
        tap_offsets = torch.arange(kernel[axis], device=offset.device) * dilation - pad
        return tap_offsets[:, None] + torch.arange(offset.shape[2 + axis], device=offset.device) * stride

    layout = (-1, *kernel, 2)  # groups, the kernel's rows and columns, (dy, dx)
    dy, dx = offset.unflatten(1, layout).unbind(4)
    rows = (
        dy
        + compute_tap_positions(0, geometry.stride_h, geometry.pad_h, geometry.dilation_h)[:, None, :, None]
    )
    columns = (
        dx
        + compute_tap_positions(1, geometry.stride_w, geometry.pad_w, geometry.dilation_w)[None, :, None, :]
    )
    gradient.unflatten(1, layout).masked_fill_(((rows <= -1) | (columns <= -1)).unsqueeze(4), 0)
