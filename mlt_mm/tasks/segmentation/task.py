"""The semantic segmentation task, and the metric that dumps its predictions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmengine.config import Config
from mmengine.evaluator import DumpResults
from mmengine.registry import METRICS
from mmengine.visualization import Visualizer
from mmseg.models import FPN, EncoderDecoder, FCNHead, FPNHead, SegformerHead, UPerHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import TRANSFORMS

from ...data.hold_out import apply_training_digests
from ...data.images import LoadImageFromFile
from ...data.label_values import DEFAULT_IGNORE_INDEX
from ...data.masks import LoadAnnotations, encode_mask
from ...data.pairs import ADE20KDataset, BaseSegDataset, CityscapesDataset
from ...metrics.segmentation import IoUMetric
from ...utils.config_tree import as_list, walk_dicts
from ...utils.errors import UsageError
from ..base import Task
from . import export, exported, memory, report, template
from .binary import adapt_binary_heads, select_tta_model, validate_binary_heads
from .error_analysis import SegmentationAnalysis
from .inference import defer_logit_resizing
from .prediction import Segmentation
from .sliding_window import find_central_window
from .submission import CityscapesSubmission

_CHANNELS_LAST_TYPES = (FPN, FCNHead, FPNHead, SegformerHead, UPerHead)


class SegmentationTask(Task):
    dump_metric = "MLTDumpLabelMaps"
    count_unit = "Pixels"
    has_label_maps = True
    component_overrides: ClassVar = {
        "DATASETS": (BaseSegDataset, ADE20KDataset, CityscapesDataset),
        "TRANSFORMS": (LoadImageFromFile, LoadAnnotations),
        "METRICS": (IoUMetric,),
    }
    float32_hooks = ("mlt_mm.tasks.float32.Float32OpsHook",)
    mixed_precision_heads = (BaseDecodeHead,)
    submission_metrics: ClassVar = {"CityscapesDataset": CityscapesSubmission}
    prediction_type = Segmentation
    pack_transform = "PackSegInputs"

    apply_checkpoint = staticmethod(apply_training_digests)
    summarize_dataset = staticmethod(template.summarize_dataset)
    validate_model_config = staticmethod(validate_binary_heads)
    draw_ground_truth = staticmethod(report.draw_ground_truth)
    create_error_analysis = SegmentationAnalysis
    build_export_network = staticmethod(export.build_export_network)
    build_exported_model = staticmethod(exported.build_exported_model)
    get_preprocessor_settings = staticmethod(export.get_preprocessor_settings)

    def supports_channels_last(self, model: Any) -> bool:
        if type(model) is not EncoderDecoder:
            return False
        consumers = [getattr(model, name, None) for name in ("neck", "decode_head", "auxiliary_head")]
        # A `conv_cfg` can put a compiled op into any of them.
        return all(part is None or type(part) in _CHANNELS_LAST_TYPES for part in consumers) and not any(
            type(module).__module__.startswith("mmcv.ops") for module in model.modules()
        )

    def replace_component(self, cfg: Config, section: Any, node: dict[str, Any], override: type) -> None:
        if override is LoadAnnotations:
            if _has_custom_transforms(section):  # one of them may convert the mask values to labels
                return
            heads = as_list(cfg.model.get("decode_head"))
            metrics = walk_dicts([cfg.get("val_evaluator"), cfg.get("test_evaluator")])
            node["num_classes"] = max(heads[-1].get("num_classes", 256), 2) if heads else 256
            node["ignored"] = [entry.get("ignore_index", DEFAULT_IGNORE_INDEX) for entry in heads]
            node["ignored"] += [entry["ignore_index"] for entry in metrics if "ignore_index" in entry]
        super().replace_component(cfg, section, node, override)

    def check_batch_size(self, cfg: Config, micro_batch_size: int, is_sync_bn_shared: bool) -> None:
        for head in as_list(cfg.model.get("decode_head")) + as_list(cfg.model.get("auxiliary_head")):
            norm_type = (head.get("norm_cfg") or {}).get("type")
            is_shared = is_sync_bn_shared and (norm_type == "SyncBN" or cfg.get("sync_bn"))
            if (
                micro_batch_size == 1
                and norm_type in ("BN", "BN2d", "SyncBN")
                and not is_shared
                and _has_global_pooling(head)
            ):
                raise UsageError(
                    f"{head['type']} applies BatchNorm after global pooling, so it cannot train on one "
                    "image. Use a micro-batch size of at least 2 (a larger train_dataloader.batch_size, or a "
                    "smaller --accumulate; model.backbone.with_cp=True saves memory), or use SyncBN on two "
                    "or more GPUs."
                )

    def get_default_tta_model(self, cfg: Config) -> dict[str, Any]:
        return {"type": "SegTTAModel"}

    def enable_tta(self, cfg: Config) -> None:
        cfg.tta_model = select_tta_model(cfg, cfg.get("tta_model") or self.get_default_tta_model(cfg))
        super().enable_tta(cfg)

    def adapt_model(self, model: Any) -> None:
        adapt_binary_heads(model)
        defer_logit_resizing(model)

    def draw(self, visualizer: Visualizer, image: np.ndarray, sample: Any, out_file: str) -> None:
        name = Path(out_file).name
        sample.pred_sem_seg.data = sample.pred_sem_seg.data.long()  # a one-channel head returns floats
        # mmseg's class captions hide most of a small image.
        visualizer.add_datasample(
            name, image, sample, out_file=out_file, with_labels=min(image.shape[:2]) >= 400
        )

    def encode_label_map(self, sample: Any, dataset: Any) -> bytes:
        labels = sample.pred_sem_seg.data.int().cpu().numpy()
        return encode_mask(labels.reshape(labels.shape[-2:]), dataset)

    def redirect_label_maps(self, cfg: Config, output_directory: Path) -> bool:
        metric = as_list(cfg.test_evaluator)[0]
        if "CityscapesMetric" not in str(metric["type"]):
            return False
        metric["output_dir"] = str(output_directory)  # it evaluates the files that it writes
        return True

    def get_class_names(self, stored_names: Sequence[str], num_classes: int) -> tuple[str, ...]:
        if num_classes <= 1 and len(stored_names) <= 1:  # one sigmoid channel predicts labels 0 and 1
            return ("background", *stored_names) if stored_names else ("0", "1")
        return super().get_class_names(stored_names, num_classes)

    def reduce_activation_memory(self, model: Any) -> None:
        memory.reduce_activation_memory(model, supports_channels_last=self.supports_channels_last(model))

    def find_input_window(
        self, model: Any, point: np.ndarray, input_size: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        if (getattr(model, "test_cfg", None) or {}).get("mode") == "slide":
            return find_central_window(point, input_size, model.test_cfg)
        return super().find_input_window(model, point, input_size)


def _has_custom_transforms(section: Any) -> bool:
    steps = [step for node in walk_dicts(section) for step in node.get("pipeline") or ()]
    step_types = [step["type"] if isinstance(step, dict) else step for step in steps]
    modules = [
        getattr(TRANSFORMS.get(step_type) if isinstance(step_type, str) else step_type, "__module__", "mmseg")
        for step_type in step_types
    ]
    return any(module.partition(".")[0] not in ("mmcv", "mmseg", "mlt_mm") for module in modules)


def _has_global_pooling(head: dict[str, Any]) -> bool:
    head_type = str(head["type"])
    has_pyramid = "UPerHead" in head_type or "PSPHead" in head_type
    return (
        1 in head.get("pool_scales", (1,))
        if has_pyramid
        else "ASPPHead" in head_type and "LR" not in head_type
    )


@METRICS.register_module()
class MLTDumpLabelMaps(DumpResults):
    """Stores only the label maps. The logits of the Cityscapes validation set would take 80 GB."""

    def process(self, data_batch: Any, predictions: Sequence[dict]) -> None:
        for sample in predictions:
            labels = sample["pred_sem_seg"]["data"].cpu().short()
            labels = labels.reshape(1, *labels.shape[-2:])
            self.results.append({"img_path": sample["img_path"], "pred_sem_seg": {"data": labels}})


TASK = SegmentationTask()
