"""The autograd functions behind `TritonOps`: each operator's kernels, forward and backward.

A function computes with `PackedWeights`. It also takes the parameters, only so that autograd routes their
gradients. `SHSA` and `CIM` return their input as the shortcut, and add to its gradient in place, after their
last use of the update's gradient: `AddNorm` may pass one tensor as both.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from .kernels.attention import run_attention_backward, run_attention_forward
from .kernels.batch_norm import run_batch_norm_backward, run_batch_norm_forward
from .kernels.depthwise import run_depthwise_backward, run_depthwise_forward
from .kernels.elementwise import run_average_pool, run_gate
from .kernels.exchange import run_exchange_backward, run_exchange_forward
from .kernels.feedforward import run_expand, run_gelu_backward, run_gelu_forward
from .kernels.layer_norm import run_norm_backward, run_norm_forward
from .kernels.linear import run_weight_gradient
from .kernels.pooling import RegionBoxes, run_pool_backward, run_pool_forward
from .kernels.reduction import sum_partials
from .packing import PackedWeights, unpack_gradients


def _define_backward(backward: Callable[..., tuple]) -> Any:
    """Wrap `backward` so that it raises on `create_graph=True`, and runs without autocast.

    torch's `once_differentiable` would silently drop a second derivative where the loss is linear.
    """

    @wraps(backward)
    def run_backward(ctx: Any, *gradients: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError("MLT's Triton kernels do not support create_graph=True. Use backend='torch'.")
        with torch.autocast(gradients[0].device.type, enabled=False):
            return backward(ctx, *(gradient.contiguous() for gradient in gradients))

    return staticmethod(run_backward)


def _split_linear(packed: Tensor, in_width: int) -> tuple[Tensor, Tensor]:
    """Split `packed` into a linear layer's weight and bias."""
    out_width = len(packed) // (in_width + 1)
    weight, bias = packed.split_with_sizes([out_width * in_width, out_width])
    return weight.view(out_width, in_width), bias


class BatchNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm: nn.Module, lower_bound: float, weight: Tensor, bias: Tensor
    ) -> Tensor:
        output, statistics = run_batch_norm_forward(x, norm, lower_bound)
        ctx.save_for_backward(x, statistics, weight, bias)
        ctx.constants = norm.training, lower_bound
        return output

    @_define_backward
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        grad_x, grad_weight, grad_bias = run_batch_norm_backward(gradient, ctx.saved_tensors, *ctx.constants)
        return grad_x, None, None, grad_weight, grad_bias


class PositionEncoding(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: PackedWeights, *_: Tensor) -> Tensor:
        conv = weights.float32[0][None]
        logits = run_depthwise_forward(x[None], conv, torch.empty_like(x))
        ctx.save_for_backward(x, logits, conv)
        ctx.groups = weights.groups
        return run_gate(x, logits)

    @_define_backward
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        x, logits, conv = ctx.saved_tensors
        grad_logits, through_conv = torch.empty_like(x), torch.empty_like(x)
        grad_x = run_gate(x, logits, gradient, grad_logits)
        partials = run_depthwise_backward(grad_logits, x[None], conv, through_conv)
        return grad_x.add_(through_conv), None, *unpack_gradients(sum_partials(partials), ctx.groups)


class AddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor,
        scales: Tensor | None,
        eps: float,
        weights: PackedWeights,
        *_: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x, update, scales, weights.float32[0])
        ctx.eps = eps
        return run_norm_forward(x, update, scales, weights.float32[0], eps)

    @_define_backward
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        x, update, scales, affine = ctx.saved_tensors
        grad_x, grad_update, partials = run_norm_backward(gradient, x, update, scales, affine, ctx.eps)
        return grad_x, grad_update, None, None, None, *sum_partials(partials)[0].chunk(2)


class SHSA(Function):
    """Eq. 2 to 7 in the paper's order: on a GPU, compressing first moves the fewest bytes."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        boxes: RegionBoxes,
        scale: float,
        eps: float,
        needs_gradient: bool,
        weights: PackedWeights,
        *_: Tensor,
    ) -> tuple[Tensor, Tensor]:
        iie, affine = weights.float32[1:3]
        compress = _split_linear(weights.low_precision[0], x.shape[-1])
        query, key_value, recover = (
            _split_linear(packed, len(compress[1])) for packed in weights.low_precision[3:]
        )
        compressed = F.linear(x.flatten(1, 2), *compress)  # Eq. 2
        pooled = run_pool_forward(compressed, boxes)  # Eq. 3
        regions, sums = run_exchange_forward(
            pooled, boxes.pyramid, iie, affine, eps, needs_gradient
        )  # Eq. 3 and 4
        keys_values = F.linear(regions, *key_value)  # Eq. 5
        attended, queries, log_sums = run_attention_forward(
            compressed, *query, keys_values, scale, needs_gradient
        )  # Eq. 6
        activations = x, compressed, pooled, sums, regions, queries, keys_values, attended, log_sums
        ctx.save_for_backward(*activations, compress[0], iie, affine, query[0], key_value[0], recover[0])
        ctx.constants = boxes, scale, eps, weights.groups
        return x, F.linear(attended, *recover).view(x.shape)  # Eq. 7

    @_define_backward
    def backward(ctx: Any, grad_x: Tensor, grad_update: Tensor) -> tuple:
        x, compressed, pooled, sums, regions, queries, keys_values, attended, log_sums, *weights = (
            ctx.saved_tensors
        )
        (compress, iie, affine, query, key_value, recover), (boxes, scale, eps, groups) = (
            weights,
            ctx.constants,
        )
        grad_queries, grad_keys_values = run_attention_backward(
            grad_update @ recover, queries, keys_values, attended, log_sums, scale
        )
        grad_sums, _, norm_partials = run_norm_backward(
            grad_keys_values @ key_value, sums, None, None, affine, eps
        )
        grad_pooled, iie_partials = run_exchange_backward(grad_sums, pooled, boxes.pyramid, iie)
        grad_compressed = run_pool_backward(grad_pooled, grad_queries, query, boxes)
        gradients = sum_partials(
            run_weight_gradient(grad_compressed, x),
            iie_partials,
            norm_partials,
            run_weight_gradient(grad_queries, compressed),
            run_weight_gradient(grad_keys_values, regions),
            run_weight_gradient(grad_update, attended),
        )
        grad_x.flatten(0, 2).addmm_(grad_compressed.flatten(0, 1), compress)
        return grad_x, None, None, None, None, None, *unpack_gradients(gradients, groups)


class CIM(Function):
    """Eq. 9 and 10. `kernels.feedforward` describes the layout of the intermediate tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: PackedWeights, *_: Tensor) -> tuple[Tensor, Tensor]:
        (expand, _convs, reduce), convs = weights.low_precision, weights.float32[1].view(3, -1)
        last_quarter = x.chunk(4, dim=-1)[3]
        pooled = run_average_pool(last_quarter, x.new_empty(last_quarter.shape))
        hidden, convolved = run_expand(x, expand), x.new_empty(3, *x.shape)
        run_depthwise_forward(hidden, convs[:2], convolved[:2])
        run_depthwise_forward(convolved[1:2], convs[2:], convolved[2:])
        ctx.save_for_backward(x, pooled, hidden, convolved, expand, convs, reduce)
        ctx.groups = weights.groups
        return x, run_gelu_forward(x, pooled, convolved, expand, reduce)

    @_define_backward
    def backward(ctx: Any, grad_x: Tensor, grad_update: Tensor) -> tuple:
        x, pooled, hidden, convolved, expand, convs, reduce = ctx.saved_tensors
        width, quarter = x.shape[-1], pooled.shape[-1]
        grad_hidden, grad_convolved, reduce_partials = run_gelu_backward(
            grad_update, x, pooled, convolved, expand, reduce
        )
        last_conv_partials = run_depthwise_backward(
            grad_convolved[2:], convolved[1:2], convs[2:], grad_convolved[1:2]
        )
        conv_partials = run_depthwise_backward(grad_convolved[:2], hidden, convs[:2], grad_hidden[1:3])
        gradients = expand.new_empty(len(expand) + convs.numel() + len(reduce), dtype=torch.float32)
        # The pool branch has its own input, and the last convolution its own launch.
        partials = (
            run_weight_gradient(grad_hidden[:3], x, 3, quarter),
            run_weight_gradient(grad_hidden[3], pooled),
            conv_partials,
            last_conv_partials,
            reduce_partials,
        )
        sum_partials(
            *partials, outputs=gradients.split_with_sizes([partial.shape[1:].numel() for partial in partials])
        )
        expand_weights = expand.view(4, -1)[:, : width * quarter].view(4, width, quarter)
        grad_x.view(-1, 4, quarter).transpose(0, 1)[:3].baddbmm_(
            grad_hidden[:3].flatten(1, 3), expand_weights[:3]
        )
        run_average_pool(grad_hidden[3] @ expand_weights[3], grad_x.chunk(4, dim=-1)[3], is_backward=True)
        return grad_x, None, *unpack_gradients([gradients], [[p for group in ctx.groups for p in group]])
