"""Logit distillation for a classifier: the teacher's probabilities are mixed into the labels."""

from functools import cached_property
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.models import MultiLabelClsHead
from mmpretrain.structures import label_to_onehot
from torch import Tensor, nn

from ..utils.errors import UsageError
from ..weights import unwrap_model
from .teacher import Teacher, denormalize_to_rgb

AGREEMENT_CHECK_IMAGES = 1000
_MARGIN_ABOVE_CHANCE = 0.05


class SoftLabelHook(Hook):
    """Mixes a teacher's probabilities into the training labels.

    Cross-entropy is linear in its target, so this equals mixing the two losses. The model stays a standard
    classifier, whose checkpoints need no teacher for testing or deployment. The teacher gets the student's
    input, after Mixup and CutMix. For a multi-label head, a sigmoid is applied to the teacher's logits too.

    Args:
        teacher: The arguments of `Teacher`. It must have the dataset's classes, in their order.
        weight: The weight of the teacher's probabilities in each label.
    """

    def __init__(self, teacher: dict[str, Any], weight: float = 0.5) -> None:
        if not 0 < weight <= 1:
            raise UsageError(f"The teacher's weight must be above 0 and at most 1; got {weight!r}")
        self.teacher_cfg = teacher
        self.weight = weight
        self.image_count = 0
        self.agreement = self.chance_agreement = self.best_agreement = 0.0
        self.is_multi_label = False

    @cached_property
    def teacher(self) -> Teacher:
        """The teacher, loaded on first use so that testing does not need it."""
        return Teacher(**self.teacher_cfg, with_head=True)

    @property
    def teacher_identity(self) -> dict[str, str]:
        return self.teacher.identity

    def before_train(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        student_class_count, teacher_class_count = model.head.num_classes, self.teacher.module.num_classes
        if student_class_count != teacher_class_count:
            raise UsageError(
                f"The teacher {self.teacher.name} has {teacher_class_count} classes, and the model has "
                f"{student_class_count}. Choose a classifier of this dataset; or distill this teacher's "
                "features with configs/distill, and pass the result as --pretrained."
            )
        self.is_multi_label = isinstance(model.head, MultiLabelClsHead)
        model.data_preprocessor.register_forward_hook(self._apply_soft_labels)

    def _apply_soft_labels(self, preprocessor: nn.Module, args: Any, batch: dict[str, Any]) -> None:
        """Replace the labels of a training `batch` with soft labels."""
        if not preprocessor.training:
            return
        samples = batch["data_samples"]
        images = denormalize_to_rgb(batch["inputs"], preprocessor)
        probabilities = self.teacher.predict_probabilities(images, is_multi_label=self.is_multi_label)
        if "gt_score" in samples[0]:
            labels = torch.stack([sample.gt_score for sample in samples]).float()
        else:
            labels = torch.stack(
                [label_to_onehot(sample.gt_label, probabilities.shape[1]) for sample in samples]
            ).float()
        if self.image_count < AGREEMENT_CHECK_IMAGES:
            self._check_agreement(labels, probabilities)
        for sample, target in zip(samples, labels.lerp(probabilities, self.weight), strict=True):
            sample.set_gt_score(target)

    def _check_agreement(self, labels: Tensor, probabilities: Tensor) -> None:
        """Raise if the teacher is at chance level, as when it is untrained or its class order differs."""
        self.image_count += len(labels)
        self.agreement += labels.gather(1, probabilities.argmax(1, keepdim=True)).sum().item()
        self.chance_agreement += labels.mean(1).sum().item()
        self.best_agreement += labels.amax(1).sum().item()
        agreement_rate, chance_rate = (
            self.agreement / self.image_count,
            self.chance_agreement / self.image_count,
        )
        # With dense or often empty multi-label targets, even a perfect teacher is close to chance.
        margin = min(_MARGIN_ABOVE_CHANCE, (self.best_agreement / self.image_count - chance_rate) / 4)
        if self.image_count >= AGREEMENT_CHECK_IMAGES and agreement_rate < chance_rate + margin:
            raise UsageError(
                f"The teacher {self.teacher.name} agrees with {agreement_rate:.1%} of the first "
                f"{self.image_count} labels, which is chance level. Choose a teacher that was trained on "
                "these classes, in this order."
            )
