"""Corrections for one-channel heads, whose logit is that of label 1. mmseg often assumes one per class."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.registry import MODELS
from mmseg.models import CrossEntropyLoss, DiceLoss, FocalLoss, SegTTAModel
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses.focal_loss import py_sigmoid_focal_loss
from torch import Tensor, nn

from ...utils.config_tree import DATALOADER_KEYS, as_list, get_type_name, list_dataset_configs
from ...utils.errors import UsageError

_SIGMOID_LOSS = "dict(type='CrossEntropyLoss', use_sigmoid=True)"
_SATURATING_LOGIT = -1e4  # its sigmoid is exactly 0, and it fits in float16


def validate_binary_heads(cfg: Config, *, is_new_run: bool) -> None:
    """Raise for a one-channel head that would train or be scored wrongly."""
    for key, head in _find_binary_heads(cfg):
        if head.get("num_classes", 2) > 2:
            raise UsageError(
                f"{key} has out_channels=1, which separates two classes, and num_classes="
                f"{head['num_classes']}. Remove out_channels, or give two classes."
            )
        if is_new_run:
            _validate_losses(key, head)
        if key == "model.decode_head" and not cfg.get("resume"):
            _validate_class_count(cfg)


def _find_binary_heads(cfg: Config) -> Iterator[tuple[str, Mapping[str, Any]]]:
    model = cfg.get("model") or {}
    if "EncoderDecoder" in get_type_name(model):
        for name in ("decode_head", "auxiliary_head"):
            for head in as_list(model.get(name)):
                if (head.get("out_channels") or head.get("num_classes")) == 1:
                    yield f"model.{name}", head


def _validate_losses(key: str, head: Mapping[str, Any]) -> None:
    for loss in as_list(head.get("loss_decode") or {"type": "CrossEntropyLoss"}):
        name = get_type_name(loss)
        if name in ("CrossEntropyLoss", "DiceLoss") and not loss.get("use_sigmoid", name == "DiceLoss"):
            raise UsageError(
                f"{key} has one output channel, so its {name} needs a sigmoid. Set "
                f"{key}.loss_decode.use_sigmoid=True."
            )
        is_lovasz_softmax = name == "LovaszLoss" and loss.get("loss_type") != "binary"
        if is_lovasz_softmax or name in ("OhemCrossEntropy", "TverskyLoss"):
            remedy = "loss_type='binary'" if is_lovasz_softmax else f"loss_decode={_SIGMOID_LOSS}"
            raise UsageError(
                f"{key} has one output channel, whose softmax in {name} is always 1. Set {remedy}, or "
                "give the head two channels."
            )
        weights = loss.get("class_weight")
        if name == "CrossEntropyLoss" and isinstance(weights, list | tuple) and len(weights) != 1:
            raise UsageError(
                f"{key} has one output channel, and class_weight={weights}. Give one number, the weight of "
                "label 1 relative to label 0."
            )
    if (head.get("sampler") or {}).get("thresh") is not None:
        raise UsageError(
            f"{key} has one output channel, whose softmax in the sampler is always 1. Set "
            f"{key}.sampler.thresh=None, which selects pixels by their loss."
        )


def _validate_class_count(cfg: Config) -> None:
    for dataset in (dataset for name in DATALOADER_KEYS for dataset in list_dataset_configs(cfg.get(name))):
        classes = (dataset.get("metainfo") or {}).get("classes")
        if isinstance(classes, list | tuple) and len(classes) != 2:
            raise UsageError(
                f"A one-channel head predicts labels 0 and 1, and a dataset has classes={classes}. Name two "
                "classes in its metainfo, the background first."
            )


def adapt_binary_heads(model: nn.Module) -> None:
    """Correct the losses and the logged accuracy of each one-channel head, in place."""
    heads: list[Any] = [module for module in model.modules() if isinstance(module, BaseDecodeHead)]
    for head in (head for head in heads if head.out_channels == 1):
        head.loss_by_feat = partial(_compute_head_losses, head.loss_by_feat, head)
        for loss in head.loss_decode.modules():
            if type(loss) is DiceLoss:
                loss.forward = partial(_compute_dice_loss, loss.forward)
            elif type(loss) is FocalLoss:
                loss.forward = partial(_compute_focal_loss, loss)
            elif type(loss) is CrossEntropyLoss and loss.use_sigmoid:
                loss.cls_criterion = partial(_compute_cross_entropy, loss.cls_criterion)


def _compute_dice_loss(
    forward: Callable[..., Tensor], logits: Tensor, labels: Tensor, *, ignore_index: int, **kwargs: Any
) -> Tensor:
    """Compare `logits` with label 1. mmseg uses label 0, which trains the head to predict the background."""
    labels = labels[:, None]
    return forward(logits.masked_fill(labels == ignore_index, _SATURATING_LOGIT), labels == 1, **kwargs)


def _compute_focal_loss(
    loss: Any,
    logits: Tensor,
    labels: Tensor,
    *,
    weight: Tensor | None,
    ignore_index: int,
    reduction_override: str | None = None,
) -> Tensor:
    """Compute the focal loss. On a CPU, mmseg raises because its target lacks the channel axis."""
    reduction = reduction_override or loss.reduction
    value = loss.loss_weight * py_sigmoid_focal_loss(
        logits.reshape(-1, 1),
        (labels == 1).reshape(-1, 1),
        weight=None if weight is None else weight.reshape(-1, 1),
        gamma=loss.gamma,
        alpha=loss.alpha,
        class_weight=loss.class_weight,
        valid_mask=(labels != ignore_index).reshape(-1, 1),
        reduction=reduction,
    )
    return value.view_as(labels) if reduction == "none" else value


def _compute_cross_entropy(
    criterion: Callable[..., Tensor], logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Call `criterion`, or return zero if every pixel is ignored, where mmseg raises."""
    if not (labels == kwargs["ignore_index"]).all():
        return criterion(logits, labels, *args, **kwargs)
    zeros = logits[:, 0].float() * 0
    return zeros if kwargs["reduction"] == "none" else zeros.sum()


def _compute_head_losses(
    loss_by_feat: Callable[..., dict], head: Any, logits: Any, samples: Any, *args: Any, **kwargs: Any
) -> dict:
    """Correct `acc_seg`. mmseg takes the argmax of one channel, and so reports the fraction of label 0."""
    losses = loss_by_feat(logits, samples, *args, **kwargs)
    if "acc_seg" in losses and isinstance(logits, Tensor):
        labels = torch.stack([sample.gt_sem_seg.data for sample in samples])
        resized = F.interpolate(
            logits.detach().float(), labels.shape[2:], mode="bilinear", align_corners=head.align_corners
        )
        is_valid = labels != head.ignore_index
        is_correct = ((resized.sigmoid() > head.threshold) == labels) & is_valid
        losses["acc_seg"] = 100 * is_correct.sum() / is_valid.sum().clamp(min=1)
    return losses


@MODELS.register_module()
class MLTBinarySegTTAModel(SegTTAModel):
    """Thresholds the mean probability. mmseg applies a second sigmoid, which puts every pixel above 0.5."""

    def merge_preds(self, data_samples_list: list[list[Any]]) -> list[Any]:
        merged_samples = super().merge_preds(data_samples_list)
        threshold = self.module.decode_head.threshold
        for merged, views in zip(merged_samples, data_samples_list, strict=True):
            probabilities = sum(view.seg_logits.data for view in views) / len(views)
            merged.pred_sem_seg.data = (probabilities > threshold).long()
        return merged_samples


def select_tta_model(cfg: Config, tta_model: dict[str, Any]) -> dict[str, Any]:
    """Return `tta_model`, with MLTBinarySegTTAModel for SegTTAModel if the decode head has one channel."""
    is_binary = "model.decode_head" in dict(_find_binary_heads(cfg))
    needs_replacement = is_binary and get_type_name(tta_model) == "SegTTAModel"
    return {**tta_model, "type": MLTBinarySegTTAModel.__name__} if needs_replacement else tta_model
