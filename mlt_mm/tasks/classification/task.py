"""The classification task, and its test-time augmentation model."""

from typing import Any, ClassVar

import numpy as np
from mmengine.config import Config
from mmengine.visualization import Visualizer
from mmpretrain.models import AverageClsScoreTTA, MultiLabelClsHead
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample

from ...data.classification import PackInputs, RandomErasing, RandomFlip, RandomResizedCrop
from ...data.folders import CustomDataset, ImageNet
from ...data.hold_out import apply_training_digests
from ...data.images import LoadImageFromFile
from ...data.labels import get_class_labels
from ...data.multi_label import MultiLabelDataset
from ...data.rand_augment import RandAugment
from ..base import Task
from . import export, exported, report, template
from .error_analysis import ClassificationAnalysis
from .prediction import Classification

_MIN_DRAWN_SIDE = 320  # pixels
_MAX_CAPTION_LINES = 12  # the number that fits at mmpretrain's font size
_CAPTION_FONT_SIZE = 7  # mmpretrain's default, in points per 224 pixels of the short side


class ClassificationTask(Task):
    component_overrides: ClassVar = {
        "DATASETS": (CustomDataset, ImageNet, MultiLabelDataset),
        "TRANSFORMS": (
            LoadImageFromFile,
            RandomResizedCrop,
            RandomFlip,
            RandAugment,
            RandomErasing,
            PackInputs,
        ),
    }
    default_data_preprocessor = "ClsDataPreprocessor"
    model_setting_keys = frozenset(("augments", "probs"))  # a classifier passes them to RandomBatchAugment
    count_unit = "Images"
    has_image_level_labels = True
    prediction_type = Classification
    pack_transform = "PackInputs"

    apply_checkpoint = staticmethod(apply_training_digests)
    summarize_dataset = staticmethod(template.summarize_dataset)
    count_labels = staticmethod(report.count_labels)
    draw_ground_truth = staticmethod(report.draw_ground_truth)
    create_error_analysis = ClassificationAnalysis
    build_export_network = staticmethod(export.build_export_network)
    build_exported_model = staticmethod(exported.build_exported_model)
    get_preprocessor_settings = staticmethod(export.get_preprocessor_settings)

    def supports_soft_labels(self, cfg: Config) -> bool:
        return "head" in cfg.model

    def get_default_tta_model(self, cfg: Config) -> dict[str, Any]:
        return {"type": "MLTClassificationTTA"}

    def enable_tta(self, cfg: Config) -> None:
        super().enable_tta(cfg)
        if cfg.model.type in ("AverageClsScoreTTA", "mmpretrain.AverageClsScoreTTA", AverageClsScoreTTA):
            cfg.model.type = "MLTClassificationTTA"

    def draw(self, visualizer: Visualizer, image: np.ndarray, sample: Any, out_file: str) -> None:
        side = max(min(image.shape[:2]), _MIN_DRAWN_SIDE)
        labels = get_class_labels(sample)
        if labels is not None and "gt_label" not in sample:  # the visualizer ignores `gt_score`
            sample = sample.new().set_gt_label(labels)
        # The caption has a line for each ground-truth and each predicted label.
        line_count = len(labels or ()) + len(sample.get("pred_label", ()))
        text_cfg = {}
        if line_count > _MAX_CAPTION_LINES:
            side = max(side, _MIN_DRAWN_SIDE * line_count // _MAX_CAPTION_LINES)
            text_cfg["size"] = _CAPTION_FONT_SIZE * _MIN_DRAWN_SIDE // 224
        visualizer.visualize_cls(image, sample, resize=side, text_cfg=text_cfg, out_file=out_file)


@MODELS.register_module()
class MLTClassificationTTA(AverageClsScoreTTA):
    """Derives `pred_label` from the averaged scores. AverageClsScoreTTA keeps that of the first view."""

    def merge_preds(self, data_samples_list: list[list[DataSample]]) -> list[DataSample]:
        samples = super().merge_preds(data_samples_list)
        head = getattr(self.module, "head", None)
        for sample in samples:
            scores = sample.pred_score
            if not isinstance(head, MultiLabelClsHead):
                sample.set_pred_label(scores.argmax(0, keepdim=True))
            elif head.thr is not None:
                sample.set_pred_label((scores >= head.thr).nonzero()[:, 0])
            else:
                sample.set_pred_label(scores.topk(head.topk).indices)
        return samples


TASK = ClassificationTask()
