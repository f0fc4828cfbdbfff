"""The sigmoid focal loss (Lin et al. 2017), which mmdet and mmseg call only for CUDA tensors.

With z the logit for the target's class and minus the logit for the others, and p = sigmoid(z), the
loss is -w (1 - p)^gamma log p.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import cast_to_full_precision


def sigmoid_focal_loss_forward(
    logits: Tensor, target: Tensor, weight: Tensor, output: Tensor, *, gamma: float, alpha: float
) -> None:
    _check_labels(target, logits.shape[1], is_weighted=weight.numel() > 0)
    z, _, w = _compute_terms(logits, target, weight, alpha)
    output.copy_(-w * (-z).sigmoid().pow(gamma) * F.logsigmoid(z))


def sigmoid_focal_loss_backward(
    logits: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, *, gamma: float, alpha: float
) -> None:
    z, is_target, w = _compute_terms(logits, target, weight, alpha)
    complement = (-z).sigmoid()  # 1 - p, without the cancellation
    slope = w * complement.pow(gamma) * (gamma * z.sigmoid() * F.logsigmoid(z) - complement)
    grad_input.copy_(torch.where(is_target, slope, -slope))


def _compute_terms(
    logits: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    logits, weight = cast_to_full_precision(logits, weight)
    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    w = torch.full_like(logits, 1 - alpha).masked_fill_(is_target, alpha)
    if weight.numel():
        w *= weight[target, None]
    return torch.where(is_target, logits, -logits), is_target, w


def _check_labels(target: Tensor, class_count: int, is_weighted: bool) -> None:
    if (target > class_count).any():
        raise ValueError(
            f"The focal loss has {class_count} classes, with label {class_count} for the background; "
            f"got label {int(target.max())}. Make num_classes the number of the dataset's classes."
        )
    # The compiled op reads past the end of the weights.
    if is_weighted and ((target < 0) | (target == class_count)).any():
        raise ValueError(
            "The focal loss's `weight` has no entry for the background. Use reduction='none', and weight "
            "the result."
        )
