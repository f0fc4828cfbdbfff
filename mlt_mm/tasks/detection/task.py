"""The detection task, with its mixed-precision hook, test-time augmentation model and dump metric."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from mmcv.ops import batched_nms
from mmdet.evaluation import DumpDetResults
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.roi_heads import BaseRoIExtractor, BBoxHead, FCNMaskHead
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_flip
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.registry import HOOKS, METRICS, MODELS
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from mmengine.utils import apply_to

from ...data.coco import CocoDataset
from ...data.hold_out import TRAINING_DIGESTS_KEY
from ...data.images import LoadImageFromFile
from ...data.importers.coco_images import IMAGE_IDS_KEY
from ...data.readers import DATA_KEYS
from ...metrics.detection import CocoMetric
from ...metrics.rle import encode_sample_masks
from ...utils.config_tree import as_list, get_type_name, list_dataset_configs, walk_dicts
from ...utils.errors import UsageError
from ...utils.lazy_tensor import get_lazy_source
from ..base import Task, get_import_path, to_float32
from . import export, exported, report, template
from .error_analysis import DetectionAnalysis
from .instance_masks import create_lazy_bitmaps, defer_mask_pasting
from .prediction import Detections
from .submission import CocoSubmission
from .training_overlap import check_no_training_images

_FLIPPED_AXES = {"horizontal": (1,), "vertical": (0,), "diagonal": (0, 1)}  # of an (H, W) mask
_ROIS_PER_CHUNK = 16


class DetectionTask(Task):
    dump_metric = "MLTDumpDetections"
    count_unit = "Objects"
    component_overrides: ClassVar = {
        "DATASETS": (CocoDataset,),
        "TRANSFORMS": (LoadImageFromFile,),
        "METRICS": (CocoMetric,),
    }
    float32_hooks = ("MLTFloat32BoxesHook", "mlt_mm.tasks.float32.Float32OpsHook")
    mixed_precision_heads = (BaseDenseHead, BBoxHead, FCNMaskHead)
    submission_metrics: ClassVar = {"CocoDataset": CocoSubmission}
    prediction_type = Detections
    pack_transform = "PackDetInputs"

    summarize_dataset = staticmethod(template.summarize_dataset)
    count_labels = staticmethod(report.count_labels)
    draw_ground_truth = staticmethod(report.draw_ground_truth)
    create_error_analysis = DetectionAnalysis
    build_export_network = staticmethod(export.build_export_network)
    build_exported_model = staticmethod(exported.build_exported_model)
    get_preprocessor_settings = staticmethod(export.get_preprocessor_settings)

    def override_components(self, cfg: Config, section: Any) -> Any:
        section = super().override_components(cfg, section)
        _apply_iscrowd_option(cfg, section)
        _exclude_per_file_metainfo(section)
        return section

    def record_components(self, cfg: Config) -> None:
        super().record_components(cfg)
        sections = [cfg.get(key) for key in DATA_KEYS]
        _apply_iscrowd_option(cfg, sections)
        _exclude_per_file_metainfo(sections)

    def apply_checkpoint(
        self, section: Any, read_dataset_meta: Callable[[], Mapping[str, Any]], is_resume: bool
    ) -> None:
        for node in _find_nodes(section, CocoDataset):
            if digests := "template" in (node.get("metainfo") or {}) and read_dataset_meta().get(
                TRAINING_DIGESTS_KEY
            ):
                node["training_digests"] = digests
        if is_resume:
            for node in _find_nodes(section, CocoDataset) + _find_nodes(section, CocoMetric):
                # A checkpoint without the entry was trained with every iscrowd=1 as a crowd.
                node.setdefault("iscrowd", read_dataset_meta().get("iscrowd", "crowd"))

    def check_test_set(self, cfg: Config, checkpoint: Mapping[str, Any]) -> None:
        for dataset in list_dataset_configs(cfg.test_dataloader):
            if "template" in (dataset.get("metainfo") or {}):
                check_no_training_images(dataset, checkpoint, cfg.load_from)

    def get_min_image_side(self, cfg: Config) -> int:
        # DINO-like detectors select their queries among feature map positions, at a stride of 8 or more.
        return math.ceil(8 * math.sqrt(cfg.model.get("num_queries", 0)))

    def adapt_model(self, model: Any) -> None:
        defer_mask_pasting(model)

    def adapt_to_smoke_test(self, cfg: Config) -> None:
        # Untrained scores are all below the threshold, and CocoMetric skips an empty result.
        for node in walk_dicts(cfg.model.get("test_cfg")):
            if "score_thr" in node:
                node.update(score_thr=0.0, max_per_img=10)

    def get_default_tta_model(self, cfg: Config) -> dict[str, Any]:
        test_cfg = cfg.model.get("test_cfg") or {}
        # A detector without NMS, such as DINO, still sets `max_per_img`.
        nms_configs = [node for node in walk_dicts(test_cfg) if "score_thr" in node and "nms" in node] or [
            test_cfg
        ]
        settings: dict[str, Any] = {
            key: node[key] for node in nms_configs for key in ("nms", "max_per_img") if key in node
        }
        return {"type": "MLTInstanceTTA", **settings}

    def is_main_metric(self, name: str) -> bool:
        # mmdet names the AP of each class CLASS_precision.
        return not name.endswith(("_precision", "mAP_75", "mAP_s", "mAP_m", "mAP_l"))

    def reduce_activation_memory(self, model: Any) -> None:
        for module in model.modules():
            if type(module) is FCNMaskHead:
                module.forward = partial(_forward_in_chunks, module.forward)

    def run_worst_case_inference(self, model: Any, images: torch.Tensor) -> None:
        """Give the RoI heads the most regions that the config allows, as their cost depends on the count."""
        if not hasattr(model, "roi_head"):
            super().run_worst_case_inference(model, images)
            return
        model.rpn_head(model.extract_feat(images))
        roi_head, test_cfg = model.roi_head, model.test_cfg
        for head, extractor, roi_count in [
            (roi_head.bbox_head, roi_head.bbox_roi_extractor, test_cfg.rpn.max_per_img),
            (roi_head.mask_head, roi_head.mask_roi_extractor, test_cfg.rcnn.max_per_img),
        ]:
            head(images.new_empty(roi_count, extractor.out_channels, *extractor.roi_layers[0].output_size))


def _forward_in_chunks(forward: Callable[..., torch.Tensor], roi_features: torch.Tensor) -> torch.Tensor:
    return torch.cat([forward(chunk) for chunk in roi_features.split(_ROIS_PER_CHUNK)])


def _find_nodes(section: Any, component_type: type) -> list[dict[str, Any]]:
    return [
        node
        for node in walk_dicts(section)
        if node.get("type") in (component_type, get_import_path(component_type))
    ]


def _apply_iscrowd_option(cfg: Config, section: Any) -> None:
    """Pass the config's `iscrowd` to each dataset and metric, which must agree."""
    if (iscrowd := cfg.get("iscrowd")) is None:
        return
    if not cfg.get("check_data", True):
        raise UsageError(f"iscrowd={iscrowd} needs this package's CocoDataset. Remove check_data=False.")
    for node in _find_nodes(section, CocoDataset) + _find_nodes(section, CocoMetric):
        node["iscrowd"] = iscrowd


def _exclude_per_file_metainfo(section: Any) -> None:
    """Exclude each dataset's image records from ConcatDataset's check for equal metainfo."""
    for node in walk_dicts(section):
        if get_type_name(node) == "ConcatDataset" and any(
            "split_version" in child for child in walk_dicts(node)
        ):
            node["ignore_keys"] = sorted(
                {*as_list(node.get("ignore_keys")), TRAINING_DIGESTS_KEY, IMAGE_IDS_KEY}
            )


@HOOKS.register_module()
class MLTFloat32BoxesHook(Hook):
    """Keeps box decoding, NMS and RoI extraction in float32 under autocast.

    mmcv's NMS fails on half-precision scores. RoI extractors cast the boxes to the dtype of the
    feature maps, and bfloat16 rounds a coordinate over 1024 to a multiple of 8.
    """

    def before_run(self, runner: Runner) -> None:
        for module in runner.model.modules():
            if isinstance(module, BaseRoIExtractor):
                module.register_forward_pre_hook(lambda _, inputs: to_float32(inputs))
            elif isinstance(module, BaseDenseHead | BBoxHead):
                module.register_forward_hook(lambda _, inputs, outputs: to_float32(outputs))


@MODELS.register_module()
class MLTInstanceTTA(BaseTTAModel):
    """Merges the detections of all views with NMS. mmdet's DetTTAModel does not support masks."""

    def __init__(self, nms: dict | None = None, max_per_img: int = 100, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.nms = nms or {"type": "nms", "iou_threshold": 0.5}
        self.max_per_img = max_per_img

    def test_step(self, data: Any) -> list[DetDataSample]:
        # With flip=True, CascadeRoIHead fails while flipping its masks. `flip_direction` records the flip.
        apply_to(data, lambda x: isinstance(x, DetDataSample), lambda x: x.set_metainfo({"flip": False}))
        return super().test_step(data)

    def merge_preds(self, data_samples_list: list[list[DetDataSample]]) -> list[DetDataSample]:
        return [self._merge_views(views) for views in data_samples_list]

    def _merge_views(self, views: list[DetDataSample]) -> DetDataSample:
        merged = views[0]
        if views := [view for view in views if len(view.pred_instances)]:
            # Lazy bitmaps stay lazy, so only the masks that NMS keeps are ever pasted.
            is_lazy = all(get_lazy_source(view.pred_instances.get("masks")) for view in views)
            pooled = InstanceData.cat([_revert_flip(view, is_lazy) for view in views])
            detections, indices = batched_nms(pooled.bboxes, pooled.scores, pooled.labels, self.nms)
            merged.pred_instances = pooled[indices[: self.max_per_img]]
            merged.pred_instances.scores = detections[: self.max_per_img, -1]  # soft-NMS changes them
            if is_lazy and (masks := merged.pred_instances.masks):
                merged.pred_instances.masks = create_lazy_bitmaps(masks, detections.device)
        return merged


def _revert_flip(view: DetDataSample, is_lazy: bool) -> InstanceData:
    """Return the instances of `view` in the original image. With `is_lazy`, the masks are a BoxMask list."""
    instances, axes = view.pred_instances, _FLIPPED_AXES.get(view.flip_direction, ())
    if view.flip_direction:
        instances.bboxes = bbox_flip(instances.bboxes, view.ori_shape, view.flip_direction)
    if is_lazy:
        instances.masks = [replace(mask, flipped_axes=axes) for mask in get_lazy_source(instances.masks)]
    elif axes and "masks" in instances:
        instances.masks = instances.masks.flip([axis + 1 for axis in axes])
    return instances


@METRICS.register_module()
class MLTDumpDetections(DumpDetResults):
    """Stores the same results as mmdet, which needs a bitmap to encode each mask."""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if get_lazy_source(sample.get("pred_instances", {}).get("masks")) is None:
                super().process(data_batch, [sample])
                continue
            sample = encode_sample_masks(sample)
            masks = sample["pred_instances"].pop("masks")
            super().process(data_batch, [sample])
            self.results[-1]["pred_instances"]["masks"] = masks


TASK = DetectionTask()
